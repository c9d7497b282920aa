"""Dates, times and durations as whole counts of nanoseconds or of periods, and back."""

import dataclasses
import datetime
import functools
import re
import warnings
import zoneinfo
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}
SECOND = NANOSECONDS["s"]
HOUR = 3600 * SECOND
DAY = 24 * HOUR
MONTH = 31 * DAY  # where months are counted, every one is given the length of the longest
TICKS = (DAY, HOUR, 60 * SECOND, SECOND, 10**6, 10**3, 1)  # what times are rounded to
ISO = re.compile(
    r"\d{4}(?P<dash>[-/.])\d\d?(?P=dash)\d\d?"
    r"((?P<gap>[ T])\d\d?:\d\d(?P<seconds>:\d\d(?P<fraction>\.\d+)?)?"
    r"(?P<zone> ?(Z|UTC|[-+]\d\d(:?\d\d)?))?)?"
)
DIGITS_ONLY = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
YEARS = range(1800, 2200)  # in which a number is taken for a date
KINDS = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64, pd.Period)


@dataclass(frozen=True)
class Clock(ABC):
    """Converts one kind of time to counts, as Python's integers, which hold any date exactly.

    A saved file holds a subclass's name and fields, so those must stay.
    """

    @abstractmethod
    def count(self, value: Any) -> int:
        """A cell as a count. One of another kind raises ``ValueError`` or ``TypeError``."""

    @abstractmethod
    def value(self, count: int) -> Any:
        """A count as a cell."""

    @property
    def ticks(self) -> tuple[int, ...]:
        """The counts to which cells may be rounded, from the coarsest down."""
        return TICKS

    def length(self, counts: float) -> Any:
        """A difference of counts as a duration."""
        return pd.Timedelta(np.timedelta64(round(counts / 1000), "us"))

    @property
    def seconds(self) -> float | None:
        """The length of one count, or None if cells have no dates."""
        return None

    @property
    def is_even(self) -> bool:
        """Whether cells have dates, and a difference of their counts is a duration."""
        return False

    @property
    def axis(self) -> Any:
        """The same for two clocks whose ``instants`` can be compared."""
        return self

    def instants(self, counts: np.ndarray) -> np.ndarray:
        """Counts (N,), as floats, on their ``axis``."""
        return counts

    def counts_at(self, instants: np.ndarray) -> np.ndarray:
        """The inverse of ``instants``."""
        return instants

    def wall_seconds(self, counts: np.ndarray) -> np.ndarray:
        """Counts (N,) of dates, as floats, in whole seconds since 1970 on the wall clock."""
        raise NotImplementedError

    def dump(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, **vars(self)}


@dataclass(frozen=True)
class Durations(Clock):
    def count(self, value: Any) -> int:
        if not isinstance(value, datetime.timedelta | np.timedelta64 | str):
            raise TypeError("expected a duration")
        return _nanoseconds(pd.Timedelta(value))

    def value(self, count: int) -> pd.Timedelta:
        return pd.Timedelta(np.timedelta64(*_with_unit(count)))


@dataclass(frozen=True)
class TimesOfDay(Clock):
    zone: Any = None

    def count(self, value: Any) -> int:
        time = datetime.time.fromisoformat(value) if isinstance(value, str) else value
        moment = datetime.datetime.combine(datetime.date(1970, 1, 1), time)
        if moment.tzinfo and self.zone and str(moment.tzinfo) != str(self.zone):
            moment = moment.astimezone(self.zone)
        return _nanoseconds(pd.Timestamp(moment.replace(tzinfo=None))) % DAY

    def value(self, count: int) -> datetime.time:
        return pd.Timestamp(count % DAY // 1000, unit="us").time().replace(tzinfo=self.zone)


@dataclass(frozen=True)
class Periods(Clock):
    frequency: str

    @property
    def ticks(self) -> tuple[int, ...]:
        return (1,)

    @property
    def seconds(self) -> float:
        return (self.value(1).start_time - self.value(0).start_time) / pd.Timedelta("1s")

    def count(self, value: Any) -> int:
        if not isinstance(value, pd.Period | datetime.date | str):
            raise TypeError("expected a period")
        return pd.Period(value, self.frequency).ordinal

    def value(self, count: int) -> pd.Period:
        return pd.Period(ordinal=count, freq=self.frequency)

    def length(self, counts: float) -> float:
        return counts

    def wall_seconds(self, counts: np.ndarray) -> np.ndarray:
        periods = pd.PeriodIndex.from_ordinals(counts.astype(np.int64), freq=self.frequency)
        return periods.asfreq("s", "start").asi8


@dataclass(frozen=True)
class Moments(Clock):
    """Timestamps. Where they have a zone, one without is taken to be in it."""

    zone: Any = None
    local: bool = False  # whether to count by the wall clock, on which every day is as long
    months: int | None = None  # to count months: 0 from their first days, 1 from their last

    @property
    def ticks(self) -> tuple[int, ...]:
        return TICKS if self.months is None else (MONTH,)

    @property
    def seconds(self) -> float:
        return 1 / SECOND

    @property
    def is_even(self) -> bool:
        return self.months is None

    @property
    def axis(self) -> str:
        return "wall clock" if self.zone is None else "UTC"

    def instants(self, counts: np.ndarray) -> np.ndarray:
        if self._counts_instants:
            return counts
        moments = pd.DatetimeIndex(self.wall_seconds(counts).astype("datetime64[s]"))
        return self._localized(moments).asi8 * float(SECOND)

    def counts_at(self, instants: np.ndarray) -> np.ndarray:
        if self._counts_instants:
            return instants
        seconds = (instants / SECOND).round().astype(np.int64).astype("datetime64[s]")
        moments = pd.DatetimeIndex(seconds, tz=self.zone and "UTC")
        return np.array([self.count(moment) for moment in moments], float)

    def count(self, value: Any) -> int:
        moment = self.parse(value)
        if self.zone is not None:
            moment = moment.tz_convert(self.zone) if moment.tz else self._localized(moment)
        elif moment.tz:
            raise ValueError("expected no time zone, as in training")
        if self.local:
            moment = moment.tz_localize(None)
        if self.months is None:
            return _nanoseconds(moment)
        moment += datetime.timedelta(days=self.months)
        into_month = (moment.day - 1) * DAY + _nanoseconds(moment) % DAY
        return (12 * (moment.year - 1970) + moment.month - 1) * MONTH + into_month

    def value(self, count: int) -> Any:
        if self.months is not None:
            month, into_month = divmod(count, MONTH)
            first_day = int(np.datetime64(month, "M").astype("datetime64[D]").astype(int))
            count = (first_day - self.months) * DAY + into_month
        moment = pd.Timestamp(np.datetime64(*_with_unit(count)))
        if self.zone is None:
            return moment
        if self.local:
            return self._localized(moment)
        return moment.tz_localize("UTC").tz_convert(self.zone)

    def length(self, counts: float) -> Any:
        return super().length(counts if self.months is None else counts * 365.25 / 12 / 31)

    def wall_seconds(self, counts: np.ndarray) -> np.ndarray:
        seconds = np.floor((counts / SECOND).round(3)).astype(np.int64)  # less the floats' error
        if self.months is not None:
            month, into_month = np.divmod(seconds, MONTH // SECOND)
            start = month.astype("datetime64[M]").astype("datetime64[s]").astype(np.int64)
            return start - self.months * DAY // SECOND + into_month
        if self.zone is None or self.local:
            return seconds
        moments = pd.DatetimeIndex(seconds.astype("datetime64[s]"), tz="UTC")
        return moments.tz_convert(self.zone).tz_localize(None).asi8

    def parse(self, value: Any) -> pd.Timestamp:
        """A cell as a timestamp. Text must put the year first, so that it has one meaning."""
        if isinstance(value, str) and ISO.fullmatch(value.strip()):
            return pd.Timestamp(value.strip())
        if not isinstance(value, datetime.date | np.datetime64):
            raise TypeError("expected a date such as 2024-01-31")
        return pd.Timestamp(value)

    @property
    def _counts_instants(self) -> bool:
        return self.months is None and not (self.local and self.zone)

    def _localized(self, moment: Any) -> Any:
        """A timestamp, or an index of them, on the wall clock of the zone."""
        return moment.tz_localize(self.zone, ambiguous=False, nonexistent="shift_forward")


@dataclass(frozen=True)
class Days(Moments):
    """Python's dates."""

    def value(self, count: int) -> datetime.date:
        return super().value(count).date()


@dataclass(frozen=True)
class Text(Moments):
    """Dates that are held as text, and written again in the same way."""

    pattern: str = "%Y-%m-%d"
    digits: int = 0  # of a second's fraction
    suffixes: tuple[str, ...] = ()  # how each offset from UTC is written
    whole: bool = False  # whether the digits are held as an integer

    def parse(self, value: Any) -> pd.Timestamp:
        if isinstance(value, str | int) and not ISO.fullmatch(str(value).strip()):
            return pd.Timestamp(datetime.datetime.strptime(str(value).strip(), self.pattern))
        return super().parse(value)

    def value(self, count: int) -> str | int:
        moment = super().value(count)
        fraction = f".{count % SECOND:09d}"[: self.digits + 1] if self.digits else ""
        text = moment.strftime(self.pattern) + fraction
        if self.zone is not None:
            written = (suffix for suffix in self.suffixes if _offset(suffix) == moment.utcoffset())
            text += next(written, None) or re.sub(r"(\d\d)$", r":\1", moment.strftime("%z"))
        return int(text) if self.whole else text


CLOCKS = {kind.__name__: kind for kind in (Durations, TimesOfDay, Periods, Moments, Days, Text)}


def clock_for(name: Any, found: list[Any]) -> Clock:
    """The clock of a column with these distinct cells."""
    first = found[0]
    if isinstance(first, datetime.timedelta | np.timedelta64):
        return Durations()
    if isinstance(first, datetime.time):
        return TimesOfDay(first.tzinfo)
    if isinstance(first, pd.Period):
        return Periods(first.freqstr)
    if all(isinstance(value, str | int) for value in found):
        clock = _text_clock(name, [str(value).strip() for value in found])
        whole = all(isinstance(value, int) for value in found)
        return _coarsest(name, dataclasses.replace(clock, whole=whole), found)
    if all(type(value) is datetime.date for value in found):
        return _coarsest(name, Days(), found)
    return _coarsest(name, Moments(getattr(first, "tzinfo", None)), found)


def counts_of(name: Any, clock: Clock, found: list[Any]) -> list[int]:
    """Each cell's count."""
    counts = []
    for value in found:
        try:
            counts.append(clock.count(value))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"column {name!r} holds dates or times, but also {value!r} ({error}); correct it, "
                "or read it as missing with na_values="
            ) from None
    return counts


def spells_date(number: int, pattern: str) -> bool:
    """Whether a whole number's digits are a date of our times, in a format such as ``%Y%m%d``."""
    digits = len(datetime.date(2000, 1, 1).strftime(pattern))
    if not digits - 1 <= len(str(number)) <= digits:  # a number loses a leading zero
        return False
    text = str(number).zfill(digits)
    try:
        date = datetime.datetime.strptime(text, pattern)
    except ValueError:
        return False
    return date.year in YEARS and date.strftime(pattern) == text


def _coarsest(name: Any, clock: Moments, found: list[Any]) -> Moments:
    """The clock, counting months or local days if the cells are whole ones apart."""
    days = dataclasses.replace(clock, local=True)
    if len({count % DAY for count in counts_of(name, days, found)}) > 1:
        return clock
    for months in (0, 1):
        monthly = dataclasses.replace(days, months=months)
        if len(found) > 2 and all(monthly.count(value) % MONTH < DAY for value in found):
            return monthly
    return days


def _text_clock(name: Any, texts: list[str]) -> Text:
    matches = [match for text in texts if (match := ISO.fullmatch(text))]
    if not matches:
        return Text(pattern=_only_pattern(name, texts))
    fullest = max(matches, key=lambda match: len(match[0]))
    pattern = "%Y{0}%m{0}%d".format(fullest["dash"])
    if fullest["gap"]:
        pattern += fullest["gap"] + "%H:%M" + ":%S" * bool(fullest["seconds"])
    digits = len(fullest["fraction"] or ".") - 1
    zoned = [match for match in matches if match["zone"]]
    if not zoned:
        return Text(pattern=pattern, digits=digits)
    suffixes = tuple(sorted({match["zone"] for match in zoned}))
    if len(offsets := set(map(_offset, suffixes))) == 1:
        return Text(
            datetime.timezone(offsets.pop()), pattern=pattern, digits=digits, suffixes=suffixes
        )
    if zone := _zone_of(zoned):
        return Text(zone, pattern=pattern, digits=digits, suffixes=suffixes)
    return Text(datetime.UTC, pattern=pattern, digits=digits)


@functools.cache
def _offset(suffix: str) -> datetime.timedelta:
    return pd.Timestamp(f"2000-01-01 00:00{suffix}").utcoffset()


def _zone_of(matches: list[re.Match[str]]) -> zoneinfo.ZoneInfo | None:
    """A zone whose daylight saving gives each of some texts the offset that it has, if any does."""
    seconds = [int(pd.Timestamp(match[0]).timestamp()) for match in matches]
    offsets = [_offset(match["zone"]) for match in matches]
    moments = pd.DatetimeIndex(np.array(seconds, "datetime64[s]"), tz="UTC")
    local = moments.tz_localize(None) + pd.TimedeltaIndex(offsets)
    examples = dict(zip(offsets, moments.to_pydatetime(), strict=True))
    for key in sorted(key for key in zoneinfo.available_timezones() if "/" in key):
        zone = zoneinfo.ZoneInfo(key)
        may_fit = all(own.astimezone(zone).utcoffset() == o for o, own in examples.items())
        if may_fit and (moments.tz_convert(zone).tz_localize(None) == local).all():
            return zone
    return None


def _only_pattern(name: Any, texts: list[str]) -> str:
    """The format that reads the most texts as dates. It raises if two read equally many."""
    some = texts[:: len(texts) // 20 + 1]  # one is too few: "May" is both a short and a full name
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns where it overrules dayfirst
        guesses = {guess_datetime_format(t, first) for t in some for first in (False, True)}
    guesses |= {DIGITS_ONLY.get(len(text)) for text in some if text.isdigit()}
    patterns = sorted(p for p in guesses if p and not re.search("%Y.*%d.*%m|%z", p))
    read = {p: pd.to_datetime(texts, format=p, errors="coerce").notna() for p in patterns}
    most = max((own.sum() for own in read.values()), default=0)
    best = [pattern for pattern, own in read.items() if own.sum() == most]
    if len(best) != 1:
        doubt = "whose day and month could be swapped" if best else "whose format is unclear"
        raise ValueError(
            f"column {name!r} holds dates such as {texts[0]!r}, {doubt}; convert it with "
            f"pd.to_datetime(..., format=), or pass types={{{name!r}: 'nominal'}}"
        )
    return best[0]


def _nanoseconds(value: pd.Timestamp | pd.Timedelta) -> int:
    return int(value.asm8.view("i8")) * NANOSECONDS[value.unit]


def _with_unit(nanoseconds: int) -> tuple[int, Any]:
    """Microseconds where they suffice, since nanoseconds reach only some 300 years."""
    return (nanoseconds, "ns") if nanoseconds % 1000 else (nanoseconds // 1000, "us")
