"""What users may rely on equals surface.txt. A line there can be added to, but never taken away."""

import inspect
from pathlib import Path

import chimera
from chimera import cluster
from chimera.cli import commands
from support import documents

# Chimera makes these, so their constructors are not public.
GIVEN = {"Applied", "AsyncProcess", "Change", "Denial", "Process", "Result", "SystemCall"}
GIVEN |= {"Workspace", "ChimeraError", "ConflictError", "LostError"}


def signature(function):
    whole = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    bare = [each for each in bare if each.name != "self"]
    return str(whole.replace(parameters=bare, return_annotation=whole.empty))


def python_names():
    for module in (chimera, cluster):
        for name in module.__all__:
            thing, full = getattr(module, name), f"{module.__name__}.{name}"
            yield full + ("" if name in GIVEN else signature(thing))
            own = [c for c in getattr(thing, "__mro__", ()) if c.__module__.startswith("chimera")]
            members = {m for c in own for m in (*vars(c), *inspect.get_annotations(c))}
            for member in sorted(m for m in members if not m.startswith("_")):
                value = getattr(thing, member, None)
                is_method = inspect.isfunction(value) or inspect.ismethod(value)
                yield f"{full}.{member}{signature(value) if is_method else ''}"


def command_lines():
    for path, entry in commands.walk():
        if isinstance(entry, commands.CommandGroup):
            words = [] if path else ["--version"]
        else:
            parser, _ = commands.load(path, entry)
            words = ["|".join(each.choices) for each in parser.operands if each.choices]
            words += sorted(set(parser.flags) - {"-h", "--help"})
        yield " ".join(("chimera", *path, *words))


def routes():
    from fastapi import FastAPI

    from chimera.gateway import routes as api

    app = FastAPI()
    app.include_router(api.router)
    described = app.openapi()
    for path, methods in described["paths"].items():
        for method, call in methods.items():
            query = [each["name"] for each in call.get("parameters", ()) if each["in"] == "query"]
            yield " ".join((method.upper(), path, *query))
    for name, schema in described["components"]["schemas"].items():
        yield " ".join((f"{name}:", *schema.get("properties", ())))


def surface():
    return [*python_names(), *command_lines(), *routes()]


def test_the_surface_is_the_pinned_one():
    assert surface() == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_every_flag_and_public_name_is_in_the_manual():
    manual = "".join(path.read_text() for path in documents.PAGES.values())
    flags = {word for line in command_lines() for word in line.split() if word.startswith("--")}
    assert [
        name for name in (*flags, *chimera.__all__, *cluster.__all__) if name not in manual
    ] == []
