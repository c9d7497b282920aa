"""DataFrames in and out. This needs the ``tables`` extra."""

try:
    import pandas  # noqa: F401
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "TableDensity needs pandas and scikit-learn, which pyro_ar's 'tables' extra installs"
    ) from error
