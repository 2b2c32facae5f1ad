"""Writes the commits to a Delta table's log that ``deltalake`` has no call for."""

import base64
import json
import struct

from tests.data.files import write


def commit(folder, version, *actions):
    write(folder / "_delta_log" / f"{version:020}.json", "\n".join(map(json.dumps, actions)))


def first_action(folder, kind):
    lines = (folder / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


def inline_deletion_vector(deleted):
    """Return Delta's descriptor of a roaring bitmap with one array container, in Z85."""
    content = struct.pack("<IQI", 1681511377, 1, 0)
    content += struct.pack(f"<IIHHI{len(deleted)}H", 12346, 1, 0, len(deleted) - 1, 16, *deleted)
    letters = (
        "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    )
    text = "".join(letters[each - 33] for each in _ascii85(content))
    return {
        "storageType": "i",
        "pathOrInlineDv": text,
        "sizeInBytes": len(content),
        "cardinality": len(deleted),
    }


def _ascii85(content):
    return base64.a85encode(content, pad=True).replace(b"z", b"!!!!!")


def delete_rows(folder, version, rows):
    """Give the table's first file a deletion vector."""
    add = first_action(folder, "add")
    remove = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    add["deletionVector"] = inline_deletion_vector(rows)
    commit(folder, version, {"remove": remove}, {"add": add})
