"""Buffers filled from recorded datasets, and written out as one.

Each loader makes a `Recording`, whose items are read on demand, and gives it to `Target.load`:

    arrays   sources -> Table -> read_steps -> Recording
    vault    columns -> Table -> read_steps -> Recording, or its columns as they are
    minari   whole episodes                 -> Recording
    lerobot  tables and videos              -> Recording

A `Table` has one row per step, and a `Convention` that says what its flags mean.
"""
