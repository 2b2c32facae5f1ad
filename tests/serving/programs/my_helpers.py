"""The functions that my_network calls, and a value that no export may hold."""

ROWS = "private"


def first(x):
    return x.sin()


def second(x):
    return x * 3
