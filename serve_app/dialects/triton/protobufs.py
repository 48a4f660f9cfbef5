"""The messages of Triton's gRPC service, as far as we read or write them.

They are declared here and in a pool of their own, so no compiler is needed, and tritonclient can be imported
into the same process. A field is `NUMBER TYPE NAME`, and `*` marks a repeated one.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_PACKAGE = "inference"
_MESSAGES = {
    "Empty": "",
    "ModelName": "1 string name, 2 string version",
    "Live": "1 bool live",
    "Ready": "1 bool ready",
    "ServerMetadata": "1 string name, 2 string version, 3 *string extensions",
    "TensorMetadata": "1 string name, 2 string datatype, 3 *int64 shape",
    "ModelMetadata": "1 string name, 2 *string versions, 3 string platform, 4 *TensorMetadata inputs, "
    "5 *TensorMetadata outputs",
    "ModelInput": "1 string name, 2 DataType data_type, 4 *int64 dims, 8 bool optional",
    "ModelOutput": "1 string name, 2 DataType data_type, 3 *int64 dims",
    "TransactionPolicy": "1 bool decoupled",
    "ModelConfig": "1 string name, 4 int32 max_batch_size, 5 *ModelInput input, 6 *ModelOutput output, "
    "17 string backend, 19 TransactionPolicy model_transaction_policy",
    "ModelConfigResponse": "1 ModelConfig config",
    "Value": "1 bool bool_param, 2 int64 int64_param, 3 string string_param, 4 double double_param, "
    "5 uint64 uint64_param",
    "Parameter": "1 string key, 2 Value value",  # an entry of a map
    "Contents": "1 *bool bools, 2 *int32 ints, 3 *int64 int64s, 4 *uint32 uints, 5 *uint64 uint64s, "
    "6 *float floats, 7 *double doubles, 8 *bytes texts",
    "Tensor": "1 string name, 2 string datatype, 3 *int64 shape, 5 Contents contents",
    "RequestedOutput": "1 string name",
    "InferRequest": "1 string model_name, 2 string model_version, 3 string id, 4 *Parameter parameters, "
    "5 *Tensor inputs, 6 *RequestedOutput outputs, 7 *bytes raw_input_contents",
    "InferResponse": "1 string model_name, 2 string model_version, 3 string id, 4 *Parameter parameters, "
    "5 *Tensor outputs, 6 *bytes raw_output_contents",
    "StreamResponse": "1 string error_message, 2 InferResponse infer_response",
}
_DATA_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING"


def _describe() -> Any:
    """In proto2, which reads the same bytes, and tells a field that is absent from one that is zero."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", package=_PACKAGE, syntax="proto2")
    data_types = file.enum_type.add(name="DataType")
    for number, name in enumerate(_DATA_TYPES.split()):
        data_types.value.add(name=f"TYPE_{name}", number=number)
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for place, kind, name in (field.split() for field in fields.split(",") if field):
            label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            field = described.field.add(name=name, number=int(place), label=label)
            if (kind := kind.lstrip("*")).islower():
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            else:
                field.type_name = f".{_PACKAGE}.{kind}"
    return file


_pool = descriptor_pool.DescriptorPool()
_pool.Add(_describe())

MESSAGES: dict[str, Any] = {
    name: message_factory.GetMessageClass(_pool.FindMessageTypeByName(f"{_PACKAGE}.{name}"))
    for name in _MESSAGES
}
