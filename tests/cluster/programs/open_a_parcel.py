"""Runs the statement in its argument, opens a parcel, and prints which orca it then has."""

import pickle
import sys

exec(sys.argv[1])
try:
    pickle.load(open("parcel", "rb"))  # noqa: SIM115
except ImportError as error:
    sys.exit(print(error))
import orca.errors  # noqa: E402

print(orca.errors.__file__, hasattr(orca.errors, "OTHER"))
