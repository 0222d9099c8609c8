"""RunMetadata as binary, text, JSON or a length-delimited stream, also as a bare StepStats."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message

from stepstats.errors import StepstatsError
from stepstats.formats.codecs import wire
from stepstats.formats.source import Source
from stepstats.messages import RunMetadata, StepStats
from stepstats.messages._schema.frame_pb2 import RunMetadataFrame

DETAILS_FIELD = RunMetadataFrame.DETAILS_FIELD_NUMBER

_FIELD = (
    rb"(dev_?[sS]tats|step_?[sS]tats|cost_?[gG]raph|(?:partition|function)_?[gG]raphs"
    rb"|session_?[mM]etadata)"
)
_TEXT = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*\n)*" + _FIELD + rb"\s*:?\s*[{<\[]")
# Some tools dump the JSON a second time, which makes it one string with escapes.
_JSON = re.compile(rb'(?:\xef\xbb\xbf)?\s*"?\{(?:\s|\\[nrt])*\\?"' + _FIELD + rb'\\?"')
_NAME = re.compile(rb"[ -~]+")


def recognises(source: Source) -> bool:
    head = source.head
    return bool(_TEXT.match(head) or _JSON.match(head) or _binary_layout(head))


def payloads(source: Source, warnings: list[str]) -> Iterator[bytes]:
    """Each message in the file, as a binary RunMetadata."""
    try:
        if match := _TEXT.match(source.head) or _JSON.match(source.head):
            parse = _parse_text if match.re is _TEXT else _parse_json
            bare = match[1].startswith(b"dev")
            message = StepStats() if bare else RunMetadata()
            text = source.read().decode("utf-8-sig")
            try:
                parse(text, message, False)
            except (text_format.ParseError, json_format.ParseError) as strict_error:
                message.Clear()
                parse(text, message, True)
                first = re.search(r'named "(\w+)"', str(strict_error))
                example = f", such as {first[1]}" if first else ""
                warnings.append(f"skipped fields that TensorFlow no longer has{example}")
            yield _wrapped(message.SerializeToString(), bare)
        elif layout := _binary_layout(source.head):
            delimited, bare = layout
            if delimited:
                yield from (_wrapped(part, bare) for part in wire.split_delimited(source.read()))
            else:
                yield _wrapped(source.read(), bare)
    except (text_format.ParseError, json_format.ParseError, ValueError, RecursionError) as error:
        raise source.damaged(error) from error


def is_one_binary_message(head: bytes) -> bool:
    return not (_TEXT.match(head) or _JSON.match(head)) and _binary_layout(head) == (False, False)


def payload_of(message: object) -> bytes:
    """A RunMetadata or StepStats object, of our class or TensorFlow's, as a binary RunMetadata."""
    bare = {"tensorflow.RunMetadata": False, "tensorflow.StepStats": True}
    if not isinstance(message, Message) or message.DESCRIPTOR.full_name not in bare:
        raise StepstatsError(
            "expected a path, a Trace, a RunMetadata or a StepStats, and got "
            f"{type(message).__name__}"
        )
    return _wrapped(message.SerializeToString(), bare[message.DESCRIPTOR.full_name])


def as_text(message: RunMetadata) -> bytes:
    return text_format.MessageToString(message).encode()


def as_json(message: RunMetadata) -> bytes:
    return json_format.MessageToJson(message).encode() + b"\n"


def as_delimited(payload: bytes) -> bytes:
    return wire.varint(len(payload)) + payload


def _wrapped(payload: bytes, bare: bool) -> bytes:
    return wire.field(RunMetadata.STEP_STATS_FIELD_NUMBER, payload) if bare else payload


def _parse_text(text: str, message: Message, lenient: bool) -> None:
    text_format.Parse(text, message, allow_unknown_field=lenient)


def _parse_json(text: str, message: Message, lenient: bool) -> None:
    if text.lstrip().startswith('"'):
        text = json.loads(text)
    json_format.Parse(text, message, ignore_unknown_fields=lenient)


def _binary_layout(head: bytes) -> tuple[bool, bool] | None:
    """Whether the file is a delimited stream, and whether its messages are bare StepStats."""
    if (bare := _is_bare(head)) is not None:
        return False, bare
    try:
        length, start = wire.read_varint(head, 0)
    except ValueError:
        return None
    bare = _is_bare(head[start : start + length])
    return None if bare is None else (True, bare)


def _is_bare(head: bytes) -> bool | None:
    """Tell the message by the fields that lead to its first name. None if it is neither."""
    path: tuple[int, ...] = ()
    for number, content in islice(wire.first_fields(head), 5):
        path += (number,)
        if _NAME.fullmatch(content):
            if path in ((1, 1), (1, 2, 1)):  # A device, or a node on a device with no name.
                return True
            in_function = path[0] == 4 and path[2:] == (1, 1)
            if in_function or path in ((1, 1, 1), (1, 1, 2, 1), (2, 1, 1), (3, 1, 1)):
                return False
            break
    return False if _is_whole_message(head) else None


def _is_whole_message(head: bytes) -> bool:
    """For a RunMetadata so small that it may name nothing, as with every switch off."""
    try:
        message = RunMetadata.FromString(head)
    except DecodeError:
        return False
    known_size = message.ByteSize()
    has_details = RunMetadataFrame.FromString(head).HasField("details")
    message.DiscardUnknownFields()
    return has_details or 0 < known_size == message.ByteSize()
