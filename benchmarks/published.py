"""Mean test negative log-likelihoods in nats, from the papers that the manual cites."""

# FVSBN, NADE, and the half-width of a 95% interval (Uria16)
NADE = {
    "adult": (13.17, 13.19, 0.05),
    "connect4": (12.39, 11.99, 0.01),
    "dna": (83.64, 84.81, 0.57),
    "mushrooms": (10.27, 9.81, 0.04),
    "nips": (276.88, 273.08, 1.11),
    "ocr_letters": (39.30, 27.22, 0.21),
}
MNIST = 88.33  # NADE (Uria16)
RNADE = {"red_wine": 9.36, "white_wine": 10.23, "parkinsons": 0.90}  # Uria16

# The orderless NADE (Uria14): an ensemble of 16 orders; on MNIST, one order and 128
ORDERLESS = {
    "adult": 13.19,
    "connect4": 12.58,
    "dna": 82.31,
    "mushrooms": 9.68,
    "nips": 272.38,
    "ocr_letters": 27.31,
}
ORDERLESS_MNIST = 89.17, 85.10

# The lowest figure among those papers, and its source
TWENTY = {
    "nltcs": (5.99, "Watson23"),
    "msnbc": (6.03, "Peharz19"),
    "kdd": (2.07, "Peharz19"),
    "plants": (12.26, "Watson23"),
    "baudio": (38.67, "Peharz19"),
    "jester": (51.29, "Dang20"),
    "bnetflix": (54.73, "Peharz19"),
    "accidents": (26.32, "Rooshenas14"),
    "tretail": (10.72, "Dang20"),
    "pumsb_star": (21.72, "Rooshenas14"),
    "dna": (79.05, "Selvam23"),
    "kosarek": (10.52, "Dang20"),
    "msweb": (9.59, "Peharz19"),
    "book": (33.19, "Peharz19"),
    "tmovie": (47.43, "Peharz19"),
    "cwebkb": (146.9, "Peharz19"),
    "cr52": (81.17, "Watson23"),
    "c20ng": (146.9, "Peharz19"),
    "bbc": (240.31, "Watson23"),
    "ad": (13.65, "Peharz19"),
}
