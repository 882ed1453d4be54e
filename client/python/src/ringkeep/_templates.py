"""Keys and names from a function's arguments, as in `product:{id}`."""

import inspect
import re
import string
from collections.abc import Callable
from typing import Any

_formatter = string.Formatter()


class Template:
    def __init__(self, text: str, function: Callable[..., Any]) -> None:
        if not isinstance(text, str):
            raise TypeError('the decorator takes a template, as in @cache.cached("product:{id}")')
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "a generator does its work after it has returned, so it cannot be decorated"
            )
        self._signature = inspect.signature(function)
        self._parts = list(_formatter.parse(text))
        for _, field, _, _ in self._parts:
            if field is not None and re.split(r"[.\[]", field)[0] not in self._signature.parameters:
                raise ValueError(
                    f"{{{field}}} in {text!r} names no argument of {function.__name__}"
                )

    def render(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, bool]:
        """Also says whether no other arguments could give the same text."""
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        text, is_unique = "", True
        for at, (literal, field, spec, conversion) in enumerate(self._parts):
            text += literal
            if field is None:
                continue
            value = _formatter.get_field(field, (), bound.arguments)[0]
            shown = format(_formatter.convert_field(value, conversion), spec or "")
            text += shown
            if type(value) is not str and " object at 0x" in shown:
                raise TypeError(
                    f"{{{field}}} would be an object's address, so name one of its fields"
                )
            if conversion != "r" and any(later[1] is not None for later in self._parts[at + 1 :]):
                separator = self._parts[at + 1][0]
                is_unique &= (shown + separator).find(separator) == len(shown)
        return text, is_unique
