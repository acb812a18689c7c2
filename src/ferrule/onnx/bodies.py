"""Functions: the bodies that the standard gives its operators, and attributes that refer to a caller's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto

from ferrule.core.errors import UnsupportedError

Attributes = Mapping[str, AttributeProto]


def bound(attributes: Iterable[AttributeProto], outer: Attributes) -> dict[str, AttributeProto]:
    """Within a function, an attribute may stand for one of the calling node's, and is absent if that is."""
    return {
        attribute.name: outer[attribute.ref_attr_name] if attribute.ref_attr_name else attribute
        for attribute in attributes
        if not attribute.ref_attr_name or attribute.ref_attr_name in outer
    }


def standard_body(
    schema: Any, opset: int, node: NodeProto, types: Sequence[TypeProto | None], attributes: Attributes
) -> FunctionProto:
    """The body of `node`, which may depend on its `attributes` and on the `types` of its inputs."""
    if unknown := set(attributes) - set(schema.attributes):
        raise UnsupportedError(f"the attribute {min(unknown)!r} is not supported.")
    dependent = schema.has_context_dependent_function
    versions = schema.context_dependent_function_opset_versions if dependent else schema.function_opset_versions
    version = max((version for version in versions if version <= opset), default=min(versions))
    body = FunctionProto()
    if dependent:
        whole = NodeProto(op_type=node.op_type, output=node.output, attribute=_named(attributes))
        whole.input.extend("" if type is None else name for name, type in zip(node.input, types, strict=True))
        described = [b"" if type is None else type.SerializeToString() for type in types]
        data = schema.get_context_dependent_function_with_opset_version(version, whole.SerializeToString(), described)
    else:
        data = schema.get_function_with_opset_version(version)
    body.ParseFromString(data)
    if not body.node:
        raise UnsupportedError("the standard gives it no body for these inputs and attributes.")
    defaults = {name: given.default_value for name, given in schema.attributes.items() if given.default_value.type}
    body.attribute_proto.extend(_named(defaults))
    return body


def _named(attributes: Attributes) -> list[AttributeProto]:
    """Copies of `attributes`, each with its key as its name."""
    copies = [AttributeProto() for _ in attributes]
    for copy, (name, attribute) in zip(copies, attributes.items(), strict=True):
        copy.CopyFrom(attribute)
        copy.name = name
    return copies
