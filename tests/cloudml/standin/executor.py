"""The stand-in transfer tool, which also passes commands on to cml as the private one does."""

import json
import os
import sys

from .state import State


def main(home, argv):
    state = State(home)
    match argv:
        case ["compute", "cloudml", "cml", "--", *rest]:
            from . import cml

            return cml.main(home, rest)
        case ["storage", "juicefs", "upload", "--local_dir", folder, "--url", url, "--no_manifest", "--json"]:
            verb, argument = upload, folder
        case ["storage", "juicefs", "download", "--url", url, "--output_dir", folder, "--refresh_list", "--json"]:
            verb, argument = download, folder
        case ["storage", "juicefs", "probe", "--url", url, "--markers", names, "--max_depth", "0", "--json"]:
            verb, argument = probe, names
        case _:
            sys.exit(f"Error: unknown command {argv}")
    state.note_call(verb.__name__, argv)
    from urllib.parse import parse_qsl

    query = dict(parse_qsl(url.partition("?")[2]))
    if os.path.isdir(state.on_volume("", query["cluster"], query["name"])):
        reply = verb(state, state.on_volume(query["path"], query["cluster"], query["name"]), argument)
    else:
        reply = {"status": "error", "exit_code": 1, "message": "no such volume"}
    return print(
        "refreshing {cache}\n" * state.faults()["noise"] + json.dumps({"status": "ok", "exit_code": 0} | reply)
    )


def copy(source, target, most=-1):
    count = 0
    for parent, _, names in os.walk(source):
        for name in names:
            path = os.path.normpath(os.path.join(target, os.path.relpath(parent, source), name))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(os.path.join(parent, name), "rb") as old, open(f"{path}.partial", "wb") as new:
                new.write(old.read(most))
            os.replace(new.name, path)
            count += 1
    return {"files": count}


def upload(state, remote, folder):
    return copy(folder, remote)


def download(state, remote, folder):
    return copy(remote, folder, 1000 if state.take("tear_downloads") else -1)


def probe(state, remote, names):
    markers = {name: {"exists": os.path.isfile(f"{remote}/{name}")} for name in names.split(",")}
    hits = [{"markers": markers}] * os.path.isdir(remote)
    return {"hit_count": len(hits), "hits": hits}
