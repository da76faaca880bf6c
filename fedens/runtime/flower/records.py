"""Our messages as the content of Flower's.

A message is one Flower `Array` that holds safetensors. Flower uploads every array as an object of
its own, so one array costs one request, however many tensors it holds.
"""

from flwr.app import Array, ArrayRecord, RecordDict

from fedens.message import Message
from fedens.runtime.failures import MalformedError, decode, failure_reply

RECORD = "fedens"
_ARRAY = "message"


def to_records(message: Message | Exception) -> RecordDict:
    """An exception travels as JSON with its kind, and `from_records` raises it again."""
    if isinstance(message, Exception):
        message = failure_reply(message)
    return pack(message.to_bytes())


def from_records(records: RecordDict) -> Message:
    """Raises the `InputError` or `RunError` that `records` carry, or else `MalformedError`."""
    return decode(unpack(records))


def pack(encoded: bytes) -> RecordDict:
    array = Array("uint8", (len(encoded),), "safetensors", encoded)
    return RecordDict({RECORD: ArrayRecord({_ARRAY: array})})


def unpack(records: RecordDict) -> bytes:
    record = records.get(RECORD)
    if not isinstance(record, ArrayRecord) or _ARRAY not in record:
        raise MalformedError(f"The message has no ArrayRecord {RECORD!r} with an array {_ARRAY!r}.")
    return record[_ARRAY].data
