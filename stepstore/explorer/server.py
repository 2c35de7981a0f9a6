"""Starting and stopping the explorer."""

import os
import secrets
import socket
import threading
import webbrowser
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from stepstore.errors import StepstoreError
from stepstore.explorer.library import Library, Saved, load_saved
from stepstore.report.study import without_study
from stepstore.report.template import render_page, title_of
from stepstore.store.folders.locations import Location
from stepstore.store.reading.run import RunLike

_HOST = "127.0.0.1"


class Explorer:
    """A running explorer, from `view`. It stops at `close`, at the end of a `with` statement, or with the process."""

    url: str
    """The address to open, with its token."""

    def __init__(self, server: Any, url: str) -> None:
        self._server, self.url = server, url
        self._thread = threading.Thread(target=server.serve_forever, args=[0.1], daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop serving, and free the port."""
        self._server.shutdown()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Explorer at {self.url}>"


def view(
    source: RunLike,
    *,
    port: int = 8642,
    open: bool = True,
    wait: bool = True,
    load: Sequence[Location | Saved] | Location | Saved = (),
    target: str | None = None,
) -> Explorer:
    """Serve a page that explores stored runs, and print its address. It listens on 127.0.0.1, and only reads.

    Args:
        source: A store, a model's folder in it, one run, or a study's folder. An open run keeps its selection and its
            derived sites.
        port: The port to listen on. With 0, a free one is chosen.
        open: Whether to open the page in a browser.
        wait: Whether to serve until Ctrl-C is pressed. In a notebook, pass False to go on working meanwhile.
        load: Directions and probes to colour texts by, or the files that they were saved to.
        target: As for `write_report`.

    Returns:
        The explorer, which is still running unless `wait` is true.

    Examples:
        >>> with ss.view("store", port=0, open=False, wait=False) as explorer:
        ...     pass
        Exploring at http://127.0.0.1:.../?token=...
    """
    from werkzeug.serving import WSGIRequestHandler, make_server

    from stepstore.explorer.app import make_app

    class QuietHandler(WSGIRequestHandler):
        def log_request(self, *_: object) -> None:
            """Log nothing, since every address holds the token."""

    source, study = without_study(source)
    library = Library(source, target, load_saved([load] if isinstance(load, str | os.PathLike | Saved) else load))
    title = study.title if study else title_of(library.folder.name, list(library.runs.values()))
    page = render_page(title, study.sections if study else [], is_study=study is not None, data=None)
    token = secrets.token_urlsafe(24)
    try:
        listening = socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        raise StepstoreError(
            f"Port {port} is taken or not allowed; choose another, or a free one with `port=0`."
        ) from error
    with listening:
        app, port = make_app(library, page, token), listening.getsockname()[1]
        server = make_server(_HOST, port, app, threaded=True, request_handler=QuietHandler, fd=listening.fileno())
    explorer = Explorer(server, f"http://{_HOST}:{port}/?token={token}")
    print(f"Exploring at {explorer.url}", flush=True)
    if open:
        webbrowser.open(explorer.url)
    if wait:
        with explorer, suppress(KeyboardInterrupt):
            print(f"From another machine, first run: ssh -L {port}:{_HOST}:{port} {socket.gethostname()}")
            print("Press Ctrl-C to stop.", flush=True)
            threading.Event().wait()
    return explorer
