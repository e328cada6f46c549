"""The port of a prefill's peer routes.

They are on its bootstrap port, unless the Rust front end serves that. They are then on the guard's status server,
whose port is entered in SGLang's own table of rooms, under a room that no request may have.
"""

from __future__ import annotations

from typing import Any

import requests
from yarl import URL

from sglang_guard import http

NOT_HERE = (401, 404)  # what a server answers for a route that it lacks, with and without an API key
_ROOM = 0
_TIMEOUT_S = 2.0


def announce(bootstrap: URL, port: int) -> None:
    """SGLang forgets a room after two minutes, so this must be repeated."""
    with http.session() as session:
        entry = {"bootstrap_room": _ROOM, "dp_rank": port}
        session.post(str(bootstrap.with_path("/register_dp_rank")), json=entry, timeout=_TIMEOUT_S).raise_for_status()


def locate(url: URL) -> URL:
    """Where a peer route is, given its URL on the bootstrap port. That URL itself, if no other port is announced."""
    with http.session() as session:
        question = {"bootstrap_rooms": [_ROOM]}
        table = str(url.with_path("/query_dp_ranks"))
        answer = session.post(table, json=question, timeout=_TIMEOUT_S, allow_redirects=False)
    try:
        return url.with_port(int(answer.json()[str(_ROOM)]))
    except (ValueError, LookupError, TypeError):
        return url


class PeerRoute:
    """Posts to one route of one prefill. The port is looked up again after any failure, since prefill may restart."""

    def __init__(self, url: str) -> None:
        self._on_bootstrap_port = self._url = URL(url)

    def post(self, session: requests.Session, body: Any, timeout: float | tuple[float, float]) -> requests.Response:
        url, self._url = self._url, self._on_bootstrap_port
        response = session.post(str(url), json=body, timeout=timeout, allow_redirects=False)
        if response.status_code in NOT_HERE and (found := locate(self._on_bootstrap_port)) != url:
            response = session.post(str(url := found), json=body, timeout=timeout, allow_redirects=False)
        self._url = url
        return response
