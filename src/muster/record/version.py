__version__ = "0.1.0"

# Stamped on every stored record. Raise it only together with a migration in `codec`.
FORMAT = 1
