"""Actors in other threads and processes.

An actor's `Writer` checks steps, and its `Link` sends them. In the memory's process, a `Server`
accepts each link, a `Session` gives what comes over it to an `Inflow`, and the `Hub` knows who
writes where.
"""
