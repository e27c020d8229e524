"""Typed Python functions as tools."""

import inspect
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from types import MethodType, ModuleType
from typing import Annotated, Any

import docstring_parser
from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from reflectgym.episode import ToolSpec
from reflectgym.errors import InputError, ToolError
from reflectgym.plugins import attribute_of, load_module
from reflectgym.tools.documents.schemas import object_schema
from reflectgym.tools.results import finished
from reflectgym.tools.tool import Tool


class _UntitledSchema(GenerateJsonSchema):
    """Titles only repeat the names, and every token of a prompt costs."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def tool_from_function(
    function: Callable[..., Any], *, call_limit: int | None = None, hide_bound: bool = False
) -> Tool:
    """Make a tool that is described by a function's signature and docstring.

    Args:
        function: A function, which may be async. Its arguments are converted to their annotated types,
            and one with no annotation takes any JSON value.
        call_limit: The most calls that one episode may make. By default there is no limit.
        hide_bound: Keep the keywords that a `functools.partial` binds out of the tool's document.
            Otherwise they are defaults that a call may replace.

    Returns:
        A tool that calls this very function. Pass it to `load_tools` to give each episode its own state.

    Raises:
        InputError: The function takes `*args`, or an argument has a type that JSON can't hold.
    """
    original = function.func if isinstance(function, partial) else function
    name = getattr(original, "__name__", type(original).__name__)
    docstring = docstring_parser.parse(inspect.getdoc(original) or "")
    try:
        signature = _signature(function, hide_bound)
        named = _named_parameters(name, signature)
        model = _arguments_model(name, named, open_ended=len(named) < len(signature.parameters))
        schema = model.model_json_schema(schema_generator=_UntitledSchema)
    except (PydanticUserError, NameError, AttributeError, TypeError) as error:
        reason = str(error).partition(". ")[0].partition("\n")[0]
        raise InputError(
            f"{name} can't be a tool: {reason}. Annotate it with types that JSON can hold, "
            "or start its name with _ to leave it out."
        ) from error
    del schema["title"]
    parameters = object_schema(schema)
    for documented in docstring.params:
        if documented.description and documented.arg_name in parameters["properties"]:
            parameters["properties"][documented.arg_name]["description"] = documented.description

    def call(**arguments: Any) -> Any:
        try:
            checked = model.model_validate(arguments)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise ToolError("; ".join(faults)) from None
        positional, keywords = [], dict(checked.model_extra or {})
        for field, parameter in named.items():
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                positional.append(getattr(checked, field))
            # A default that is left out stays the function's own object, not pydantic's copy of it.
            elif parameter.name in arguments or not _has_plain_default(parameter):
                keywords[parameter.name] = getattr(checked, field)
        return finished(function(*positional, **keywords))

    vars(call)["__wrapped__"] = function
    returns = (docstring.returns and docstring.returns.description) or _type_name(signature.return_annotation)
    return Tool(ToolSpec(name, (docstring.description or "").strip(), parameters, returns, call_limit), call)


def function_behind(tool: Tool) -> Callable[..., Any] | None:
    """The function that `tool_from_function` made this tool of, if it did."""
    made_here = getattr(tool.function, "__globals__", None) is globals()
    return vars(tool.function)["__wrapped__"] if made_here else None


def tools_of_module(source: str) -> list[Tool]:
    """The public functions and `Tool` objects of `file.py` or `package.module`, or what follows a colon.

    A class's methods are only described here. `load_tools` gives them an instance to run on.
    """
    return [as_tool(member) for member in members_of(load_module(split_source(source)[0]), source)]


def split_source(source: str) -> tuple[str, str]:
    """The module, and the name after the colon if there is one."""
    module_name, _, attribute = source.rpartition(":")
    return (module_name, attribute) if module_name and attribute.isidentifier() else (source, "")


def members_of(module: ModuleType, source: str) -> list[Any]:
    """The functions and `Tool` objects that a source names, in this copy of its module."""
    module_name, attribute = split_source(source)
    if attribute:
        value = attribute_of(module, module_name, attribute)
        if inspect.isclass(value):
            check_constructor(value)
            return list(methods_of(value).values())
        return list(value) if isinstance(value, list | tuple) else [value]
    exported = getattr(module, "__all__", None)
    found = {}
    for name in exported if exported is not None else [name for name in vars(module) if name[0] != "_"]:
        value = getattr(module, name)
        is_function = callable(value) and inspect.isfunction(inspect.unwrap(value))
        if isinstance(value, Tool) or (is_function and (exported or value.__module__ == module.__name__)):
            found[id(value)] = value
    if not found:
        raise InputError(
            f"{source} has no public functions. Define a typed function for each tool, "
            f"or name a class, as in {source}:Cart."
        )
    # `limited = tool_from_function(search, call_limit=2)` stands for `search`.
    made = {value.spec.name for value in found.values() if isinstance(value, Tool)}
    return [value for value in found.values() if isinstance(value, Tool) or value.__name__ not in made]


def as_tool(value: Any) -> Tool:
    """A `Tool` as it is, or one made of a function."""
    return value if isinstance(value, Tool) else tool_from_function(value)


def check_constructor(kind: type) -> None:
    """Refuse a class that each episode could not make an instance of."""
    try:
        inspect.signature(kind).bind()
    except (TypeError, ValueError) as error:
        raise InputError(
            f"Each episode calls {kind.__name__}(), which can't work ({error}). Give its arguments defaults."
        ) from None


def method_names(kind: type) -> list[str]:
    """The public methods of a class, with those of its bases first."""
    bases = [base for base in reversed(kind.__mro__) if not base.__module__.startswith("pydantic")]
    members = {name: value for base in bases for name, value in vars(base).items() if name[0] != "_"}
    return [name for name, value in members.items() if inspect.isfunction(inspect.unwrap(value))]


def methods_of(kind: type) -> dict[str, Callable[..., Any]]:
    """The public methods, bound to the class itself, which gives their signatures without an instance."""
    members = {name: inspect.getattr_static(kind, name) for name in method_names(kind)}
    if not members:
        raise InputError(f"{kind.__name__} has no public methods. Define a typed method for each tool.")
    return {
        name: getattr(kind, name)
        if isinstance(value, staticmethod | classmethod)
        else MethodType(value, kind)
        for name, value in members.items()
    }


def _signature(function: Callable[..., Any], hide_bound: bool) -> inspect.Signature:
    try:
        signature = inspect.signature(function, eval_str=True)
    except ValueError as error:  # some built-in functions have none
        raise TypeError(str(error)) from error
    bound = function.keywords if hide_bound and isinstance(function, partial) else {}
    return signature.replace(parameters=[p for p in signature.parameters.values() if p.name not in bound])


def _named_parameters(name: str, signature: inspect.Signature) -> dict[str, Parameter]:
    """By field names of our own, since pydantic reserves ones such as `schema` and `_id`."""
    if any(p.kind is Parameter.VAR_POSITIONAL for p in signature.parameters.values()):
        raise InputError(f"{name} takes *args, but a call names its arguments. Take a list instead.")
    named = [p for p in signature.parameters.values() if p.kind is not Parameter.VAR_KEYWORD]
    return {f"argument_{number}": parameter for number, parameter in enumerate(named)}


def _arguments_model(name: str, named: dict[str, Parameter], open_ended: bool) -> Any:
    fields: dict[str, Any] = {}
    for field, parameter in named.items():
        annotation = Any if parameter.annotation is Parameter.empty else parameter.annotation
        default = ... if parameter.default is Parameter.empty else parameter.default
        fields[field] = (Annotated[annotation, Field(alias=parameter.name)], default)
    return create_model(name, __config__=ConfigDict(extra="allow" if open_ended else "forbid"), **fields)


def _has_plain_default(parameter: Parameter) -> bool:
    return parameter.default is not Parameter.empty and not isinstance(parameter.default, FieldInfo)


def _type_name(annotation: Any) -> str:
    if annotation in (Parameter.empty, None):
        return ""
    return annotation.__name__ if isinstance(annotation, type) else inspect.formatannotation(annotation)
