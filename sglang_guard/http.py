"""The HTTP session that every blocking client in a worker uses."""

import requests


def session() -> requests.Session:
    """A session that ignores the environment: a proxy would see our keys, and ~/.netrc would add one."""
    made = requests.Session()
    made.trust_env = False
    return made
