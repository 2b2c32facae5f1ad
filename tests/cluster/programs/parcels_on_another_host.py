"""Opens two parcels as if on another host, and prints what their functions return."""

import pickle
import socket
import sys

sys.path.append(sys.argv[1])  # The installed packages, among which orca is only a link.
socket.gethostname = lambda: "elsewhere"
print([pickle.load(open(name, "rb"))() for name in "12"])  # noqa: SIM115
