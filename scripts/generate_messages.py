"""Regenerate the message classes and their stubs from the .proto files (`make messages`).

protoc's own Python output registers in the default descriptor pool and pins a protobuf
version, so the modules are written here from its descriptors instead.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorSet

SOURCE = Path(__file__).resolve().parents[1] / "src"
MODULE = """\
# Generated from {proto} by `make messages`. Do not edit.
from google.protobuf.internal import builder as _builder

from stepstats.messages._schema import POOL as _POOL
{imports}
DESCRIPTOR = _POOL.AddSerializedFile({descriptor!r})
_builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
"""
# protobuf unpickles a nested message through the default pool, which has TensorFlow's class
# or none. With its full name, the class pickles as a top-level one does.
NESTED = """\
{name}.__qualname__ = "{name}"
{name}.__reduce__ = lambda self: (type(self), (), self.__getstate__())
"""


def nested_names(messages: Iterable[DescriptorProto], scope: str = "") -> Iterator[str]:
    for message in messages:
        if scope and not message.options.map_entry:
            yield scope + message.name
        yield from nested_names(message.nested_type, f"{scope}{message.name}.")


def generate(out: Path) -> None:
    protos = sorted(str(path.relative_to(SOURCE)) for path in SOURCE.rglob("*.proto"))
    with tempfile.TemporaryDirectory() as scratch:
        descriptors = Path(scratch, "descriptors")
        stub_plugin = Path(sys.executable).with_name("protoc-gen-mypy")
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--plugin={stub_plugin}"]
        outputs = [f"--descriptor_set_out={descriptors}", f"--mypy_out=quiet:{out}"]
        subprocess.run([*protoc, *outputs, *protos], cwd=SOURCE, check=True)
        files = FileDescriptorSet.FromString(descriptors.read_bytes()).file
    for file in files:
        imports = "".join(
            f"from stepstats.messages._schema import {Path(name).stem}_pb2\n"
            for name in file.dependency
        )
        text = MODULE.format(
            proto=Path(file.name).name, imports=imports, descriptor=file.SerializeToString()
        )
        text += "".join(NESTED.format(name=name) for name in nested_names(file.message_type))
        (out / file.name.replace(".proto", "_pb2.py")).write_text(text)


if __name__ == "__main__":
    generate(Path(sys.argv[1]).resolve() if sys.argv[1:] else SOURCE)
