import attrs
import jsonschema

from looprig_trio.protocols import Tool

TOOL = Tool(name="add", description="Add.", schema={"type": "object"}, run=None)
TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def fields(required=(), **properties):
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


AT_THE_ROOT = [
    ({"type": "object", "$schema": "http://json-schema.org/draft-07/schema#"}, fields()),
    (
        {"oneOf": [fields("ka", k={"const": 1}, a=TEXT), fields("kb", k={"const": 2}, b=TEXT)]},
        fields("k", k={"anyOf": [{"const": 1}, {"const": 2}]}, a=TEXT, b=TEXT),
    ),
    ({"allOf": [fields("a", a=TEXT), fields("b", b=NUMBER), {"$ref": "#"}]}, fields("ab", a=TEXT, b=NUMBER)),
    ({"$ref": "#/$defs/A", "$defs": {"A": fields(a=TEXT)}}, fields(a=TEXT) | {"$defs": {"A": fields(a=TEXT)}}),
    ({"properties": None, "required": ["a", "a"], "not": {}}, fields("a", a={})),
]
IN_A_PARAMETER = [
    ({"type": ["array", "null"]}, {"type": ["array", "null"], "items": {}}),
    (
        {"type": "array", "items": [TEXT, NUMBER], "additionalItems": False},
        {"type": "array", "prefixItems": [TEXT, NUMBER], "maxItems": 2, "items": {"anyOf": [TEXT, NUMBER]}},
    ),
    ({"type": "NUMBER", "minimum": 1, "exclusiveMinimum": True, "required": True}, NUMBER | {"exclusiveMinimum": 1}),
    ({"type": "any", "description": None, "anyOf": []}, {}),
    ({"$ref": "#/$defs/Gone", "description": "Kept."}, {"description": "Kept."}),
    (TEXT | {"pattern": r"^\p{L}+$"}, TEXT),
    (True, {}),
    (fields(type=TEXT, items=TEXT, required=()), fields(type=TEXT, items=TEXT)),
]


async def test_any_tools_schema_arrives_in_a_form_that_is_taken(server, protocol, call):
    cases = AT_THE_ROOT + [(fields(a=given), fields(a=wanted)) for given, wanted in IN_A_PARAMETER]
    before = str(cases)
    await call(server.model(protocol), tools=[attrs.evolve(TOOL, schema=given) for given, _ in cases])
    tools = [tool.get("function", tool) for tool in server.requests[0].body["tools"]]
    sent = [tool.get("parameters") or tool["input_schema"] for tool in tools]
    assert sent == [wanted for _, wanted in cases]
    for schema in sent:
        jsonschema.Draft202012Validator.check_schema(schema)
    assert str(cases) == before
