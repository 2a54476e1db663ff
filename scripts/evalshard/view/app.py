"""The viewer's addresses. All lie under the token, and all only read.

The token is in the path because a browser would send a cookie to every other port of the same host too.
"""

import hmac
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from flask import Blueprint, Flask, Response, abort, g, request
from werkzeug.exceptions import HTTPException

from evalshard.compare import output, runs
from evalshard.report import page
from evalshard.scores.intervals import ALPHA
from evalshard.support import files
from evalshard.support.errors import UserError, explain
from evalshard.view import row_files
from evalshard.view.board import Board
from evalshard.view.shelf import Shelf

_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def create(shelf: Shelf, token: str) -> Flask:
    app = Flask(__name__, static_folder=None)

    @app.before_request
    def require_token() -> None:
        if not hmac.compare_digest(request.path.split("/")[1].encode(), token.encode()):
            abort(
                403, "Open the whole address that evalshard view printed. It ends in a token, which is new each time."
            )

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> Response:
        return Response(error.description, error.code, mimetype="text/plain")

    @app.errorhandler(UserError)
    @app.errorhandler(OSError)
    def fail(error: Exception) -> Response:
        return Response(explain(error), 409, mimetype="text/plain")

    if shelf.is_one_run:
        app.register_blueprint(_run_pages(shelf), url_prefix=f"/{token}")
    else:
        app.register_blueprint(_run_pages(shelf), url_prefix=f"/{token}/runs/<slug>")
        app.register_blueprint(_folder_pages(shelf), url_prefix=f"/{token}")
    return app


def _root(shelf: Shelf, name: str) -> Path:
    return shelf.root(name) or abort(404, "There is no such run.")


def _run_pages(shelf: Shelf) -> Blueprint:
    pages = Blueprint("run", __name__)

    @pages.url_value_preprocessor
    def take_name(_: str | None, values: dict[str, Any] | None) -> None:
        g.name = unquote((values or {}).pop("slug", ""))

    def board() -> Board:
        return shelf.board(_root(shelf, g.name))

    def as_json(of: Board, value: object) -> Response:
        return Response(of.run.mask.whole(files.encode(value)), mimetype="application/json")

    def held_table() -> tuple[str, int]:
        """The name of the table that the page has, and how many changes to it."""
        return request.args.get("table", ""), request.args.get("patched", 0, type=int)

    @pages.get("/")
    def frame() -> str:
        _root(shelf, g.name)
        return page.render_live(has_siblings=not shelf.is_one_run)

    @pages.get("/data")
    def data() -> Response:
        return as_json(own := board(), own.data())

    @pages.get("/changes")
    def changes() -> Response:
        since, rows = (request.args.get(name, 0, type=int) for name in ("since", "rows"))
        return as_json(own := board(), own.changes(request.args["epoch"], since, rows, *held_table()))

    @pages.get("/table")
    def table() -> Response:
        return as_json(own := board(), own.table(*held_table()))

    @pages.get("/row")
    def row() -> Response:
        own, row_id = board(), request.args["id"]
        return as_json(own, own.row(row_id)) if row_id in own.run.all_rows else abort(404, "There is no such row.")

    @pages.get("/files/<path:name>")
    def file(name: str) -> Response:
        return row_files.serve(board().run, name)

    return pages


def _folder_pages(shelf: Shelf) -> Blueprint:
    pages = Blueprint("folder", __name__)

    def render(title: str, **values: object) -> str:
        blank = dict.fromkeys(("old", "new", "error", "comparison"), "")
        return page.template("runs.html.jinja").render(blank | values, title=title, runs=shelf.entries())

    @pages.get("/")
    def listing() -> str:
        return render(f"Runs in {shelf.folder.name}")

    @pages.get("/compare")
    def compare() -> str:
        old, new = request.args["old"], request.args["new"]
        title, roots = f"From {old} to {new}", [_root(shelf, name) for name in (old, new)]
        try:
            before, after = (runs.verified(str(root)) for root in roots)
            comparison = runs.compare(before, after, runs.shared_table(before, after), ALPHA)
        except UserError as error:
            return render(title, old=old, new=new, error=str(error))

        def masked(text: str) -> str:
            return before.run.masked(after.run.masked(text))

        lines, facts, conclusion = output.parts(comparison, everything=True)
        shown = {"lines": [[*map(masked, line)] for line in lines], "facts": [*map(masked, facts)]}
        return render(title, old=old, new=new, comparison=shown | {"header": output.HEADER, "conclusion": conclusion})

    return pages
