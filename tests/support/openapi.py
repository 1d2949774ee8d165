"""Hold an answer to what `/openapi.json` says of it."""

import json
import re

from jsonschema import Draft202012Validator


def closed(schema):
    """Clients must tolerate new fields. We must document them."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    more = {"additionalProperties": False} if schema.get("type") == "object" else {}
    return more | {key: closed(value) for key, value in schema.items()}


class Contract:
    def __init__(self, document):
        self.document = closed(document)

    @classmethod
    async def of(cls, api):
        async with api.request("GET", "/openapi.json") as response:
            return cls(await response.json())

    def faults(self, method, path, status, media_type, text):
        """None for a route of the console, which is not in the document."""
        for template, operations in self.document["paths"].items():
            pattern = re.sub(r"{\w+}", "[^/]+", template)
            if re.fullmatch(pattern, path.partition("?")[0]) and method.lower() in operations:
                responses = operations[method.lower()]["responses"]
                content = (responses.get(str(status)) or responses[f"{status // 100}XX"])["content"]
                if media_type not in content:
                    return [f"{media_type} is not documented"]
                if media_type != "application/json":
                    return []
                schema = content[media_type]["schema"] | {"components": self.document["components"]}
                errors = Draft202012Validator(schema).iter_errors(json.loads(text))
                return [f"{error.json_path}: {error.message}" for error in errors]
        return []
