"""The numbers and text in a serialized `tf.train.Example`, read without TensorFlow."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf import (  # type: ignore[import-untyped, unused-ignore]
    descriptor_pb2,
    descriptor_pool,
    message as protobuf_message,
    message_factory,
    text_format,
)

from refimpl.weights import Array

# TensorFlow's example.proto and feature.proto. A map is a list of entries.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "Features"
  field { name: "feature" number: 1 label: LABEL_REPEATED type_name: "Entry" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Feature"
  field { name: "bytes_list" number: 1 type_name: "BytesList" }
  field { name: "float_list" number: 2 type_name: "FloatList" }
  field { name: "int64_list" number: 3 type_name: "Int64List" } }
message_type { name: "BytesList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Int64List"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
"""
_POOL = descriptor_pool.DescriptorPool()  # a private one cannot clash with TensorFlow's
_POOL.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Example = message_factory.GetMessageClass(_POOL.FindMessageTypeByName("Example"))


def parse_features(message: bytes) -> Mapping[str, Any]:
    """Each feature that holds numbers, by name, for `feature_values`."""
    return {
        entry.key: entry.value
        for entry in _entries(message)
        if entry.value.HasField("float_list") or entry.value.HasField("int64_list")
    }


def parse_texts(message: bytes) -> Mapping[str, bytes]:
    """Each feature that holds one string, by name."""
    strings = {entry.key: entry.value.bytes_list.value for entry in _entries(message)}
    return {name: values[0] for name, values in strings.items() if len(values) == 1}


def _entries(message: bytes) -> Any:
    try:
        example: Any = _Example.FromString(message)
    except protobuf_message.DecodeError as error:
        raise ValueError(error) from error
    return example.features.feature


def feature_values(feature: Any) -> Array:
    if feature.HasField("float_list"):
        return np.array(feature.float_list.value[:], np.float32)
    return np.array(feature.int64_list.value[:], np.int64)
