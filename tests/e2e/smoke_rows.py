"""What `helm test` makes of some workers' protections, without a router."""

from sglang_guard.inspect import client, discovery, fleet, smoke


def protections_of(*urls):
    workers, _ = client.run(lambda http: discovery.find(http, urls, smoke.parse([urls[0]])))
    fleet.compare(workers)
    return smoke.of_protections(workers)
