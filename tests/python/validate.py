"""Says whether each document fits the schema, with no field that the schema does not describe."""

import json
import sys
from pathlib import Path

from jsonschema import Draft202012Validator


def closed(node):
    return {**node, "additionalProperties": False} if "properties" in node else node


schema = json.loads(Path(sys.argv[1]).read_text(), object_hook=closed)
Draft202012Validator.check_schema(schema)
print(*(Draft202012Validator(schema).is_valid(json.loads(document)) for document in sys.argv[2:]))
