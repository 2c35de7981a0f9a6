"""The explorer's routes. They only read, and only for whoever has the token."""

import inspect
import logging
import secrets
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

import flask
import msgspec
from flask.typing import ResponseReturnValue

from stepstore.errors import StepstoreError, first_line
from stepstore.explorer.answers import Answers
from stepstore.explorer.jobs import Jobs
from stepstore.explorer.library import Library
from stepstore.explorer.search import Term, search
from stepstore.report.shown import ShownRun

_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_QUESTIONS = {name: method for name, method in vars(Answers).items() if callable(method) and name[0] != "_"}
_LONGEST_NUMBER = 12


def make_app(library: Library, page: bytes, token: str) -> flask.Flask:
    app, jobs = flask.Flask(__name__, static_folder=None), Jobs()
    # Any port will do, since that of an SSH tunnel may differ. Other names would let a web page rebind its own to us.
    app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]
    app.json.sort_keys = False  # type: ignore[attr-defined]

    @app.before_request
    def require_token() -> None:
        if not secrets.compare_digest(flask.request.args.get("token", "").encode(), token.encode()):
            flask.abort(403, "This needs the token of the running explorer. Open the address that it printed.")

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    @app.errorhandler(StepstoreError)
    @app.errorhandler(OSError)
    def explain(error: Exception) -> ResponseReturnValue:
        return {"error": str(error)}

    def answer(state: object, work: Callable[[], Any]) -> ResponseReturnValue:
        """Reply with an answer, or with its progress. `state` is what the answer depends on beside the request."""
        job = jobs.ask((state, flask.request.full_path), work)
        if not job.answer.done() or isinstance(error := job.answer.exception(), CancelledError):
            return {"progress": job.progress}
        if error and not isinstance(error, StepstoreError | OSError):
            logging.getLogger(__name__).error("%s failed", flask.request.path, exc_info=error)
            return {"error": f"This failed unexpectedly: {first_line(error)}. The terminal has the details."}
        return {"answer": job.answer.result()}

    @app.get("/")
    def whole_page() -> ResponseReturnValue:
        return page

    @app.get("/api/runs")
    def runs() -> ResponseReturnValue:
        return {"answer": library.described()}

    @app.get("/api/search")
    def matches() -> ResponseReturnValue:
        chosen = library.named_or_all(_argument("run", str))
        readers = [each.reader for each in chosen]
        terms = _argument("terms", partial(msgspec.json.decode, type=list[Term]))
        holding = flask.request.args.get("holding", ""), flask.request.args.get("prompt", -1, int)
        return answer(chosen, partial(search, readers, terms, max(0, _argument("page", int)), holding))

    @app.get(f"/api/<any({', '.join(_QUESTIONS)}):question>")
    def about_a_run(question: str) -> ResponseReturnValue:
        shown_run, method = library[_argument("run", str)], _QUESTIONS[question]
        parameters = list(inspect.signature(method).parameters.values())[1:]
        arguments = [_argument(each.name, each.annotation) for each in parameters]
        others = _other_runs(library, shown_run, question)
        return answer((shown_run, others), partial(method, Answers(library, shown_run), *arguments))

    return app


def _other_runs(library: Library, shown_run: ShownRun, question: str) -> tuple[ShownRun, ...]:
    """Return the further runs that an answer reads. Its work begins anew whenever one of them grows."""
    if question == "figures":
        return tuple(library.sweep_of(shown_run))
    other = flask.request.args.get("other")
    return () if other is None else library.named_or_all(other)


def _argument(name: str, kind: Callable[[str], Any]) -> Any:
    value = flask.request.args.get(name, type=kind)
    if value is None or (kind is int and len(str(value)) > _LONGEST_NUMBER):
        raise StepstoreError(f"The address has no usable {name!r}; go back, or open the address that was printed.")
    return value
