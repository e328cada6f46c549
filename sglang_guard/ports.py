"""Where a worker without SGLang's Python HTTP server serves the guard's routes, unless a setting says otherwise."""

STATUS_OFFSET = 1100  # clear of the ports just above a worker's, which data-parallel listeners take


def default_status_port(worker_port: int) -> int:
    return worker_port + STATUS_OFFSET
