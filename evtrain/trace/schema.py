"""The fields of each kind of record, as docs/trace-format.md lists them."""

from collections.abc import Callable, Mapping
from typing import Any

from evtrain.trace.spans import KINDS

Check = Callable[[Any], bool]
LARGEST = 2**63


def _text(value: Any) -> bool:
    return type(value) is str


def _flag(value: Any) -> bool:
    return type(value) is bool


def _count(value: Any) -> bool:
    return type(value) is int and 0 <= value < LARGEST


def _finite(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < LARGEST)


def _number(value: Any) -> bool:
    return _finite(value) or value in ("nan", "inf", "-inf")


def _list_of(check: Check) -> Check:
    return lambda value: type(value) is list and all(map(check, value))


def _steps(value: Any) -> bool:
    pair = type(value) is list and len(value) == 2
    return pair and _count(value[0]) and (value[1] is None or _count(value[1]))


def _metrics(value: Any) -> bool:
    return type(value) is dict and all(map(_number, value.values()))


_texts = _list_of(_text)

HEADER: dict[str, Check] = {
    "rank": _count,
    "ranks": _count,
    "began": _count,
    "device": _text,
    "watch": _flag,
    "steps": _steps,
    "packs": _texts,
}
# A record is of the kind whose name is among its keys. A `?` marks a field that may be absent.
RECORDS: dict[str, dict[str, Check]] = {
    "site": {
        "site": _count,
        "kind": lambda value: _text(value) and value in KINDS,
        "name?": _text,
        "point?": _text,
        "pack?": _text,
        "location?": _text,
        "aside?": _texts,
    },
    "in": {"in": _count, "step": _count, "t": _count, "phase?": _text, "filler?": _flag},
    "out": {"out": _count, "t": _count, "error?": _text},
    "background": {
        "background": _count,
        "step": _count,
        "thread": _text,
        "t": _count,
        "ns": _count,
        "error?": _text,
    },
    "device": {"device": _count, "t": _count, "ns": _count},
    "veto": {"veto": _text, "step": _count},
    "skip": {"skip": _text, "step": _count},
    "metrics": {"metrics": _metrics, "step": _count, "t": _count},
    "changed": {
        "changed": _text,
        "step": _count,
        "digest": _text,
        "size?": _number,
        "parts?": _texts,
        "zeroed?": _flag,
    },
    "nan": {"nan": _text, "step": _count},
    "failure": {"failure": _text, "step": _count, "stack": _texts},
    "hang": {"hang": _text, "step": _count, "t": _count, "seconds": _finite, "stack": _texts},
    "missing": {"missing": _list_of(_count), "verdict": _text},
    "sharded": {"sharded": _flag},
    "full": {"full": _flag},
}


def kind_of(record: Any) -> str:
    """The kind of a sound record. For any other, the `ValueError` says what is wrong."""
    if type(record) is not dict:
        raise ValueError("it is not a JSON object")
    for key in record:
        if key in RECORDS:
            require(RECORDS[key], record)
            return str(key)
    raise ValueError("it is no known kind of record")


def require(fields: Mapping[str, Check], record: Mapping[str, Any]) -> None:
    """Raise a `ValueError` that names the first field at fault."""
    for field, check in fields.items():
        name = field.rstrip("?")
        if name not in record:
            if name == field:
                raise ValueError(f'it lacks "{name}"')
        elif not check(record[name]):
            raise ValueError(f'its "{name}" cannot be {record[name]!r:.40}')
