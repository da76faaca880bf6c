"""The base of every table of an experiment file. Each package defines its own table."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from fedens.errors import unknown


class Section(BaseModel):
    """Frozen, validated settings that refuse unknown keys and values that are not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            for key in values:
                if key not in cls.model_fields:
                    raise unknown("key", str(key), cls.model_fields)
        return values
