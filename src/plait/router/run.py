"""Starts the router, and stops it."""

import contextlib
import resource

from plait.router.app import make_app
from plait.router.fleet import Fleet
from plait.router.options import RouteOptions
from plait.server.listening import DrainingServer, bind


def route(options: RouteOptions) -> None:
    # Each open request takes two descriptors, and the usual soft limit is 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    fleet = Fleet(options)
    with bind(options.host, options.port) as listener:
        server = DrainingServer(make_app(fleet), options.drain_seconds, fleet.end_requests)
        server.run_on(listener, "the router", has_key=bool(options.api_key))
