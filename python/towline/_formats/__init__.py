"""How the values of numpy, Arrow and pandas travel. None of those is imported until one appears."""
