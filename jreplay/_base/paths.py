"""The names under which Orbax and Flax save the arrays of a train state.

Both find an array by its path in the pytree, so a path that was released never changes. Each line
has the paths of a class's array fields, in the order of the fields. So a field may be renamed, but
must keep its place, and so must a static one. An array that a class gains must be `optional`, and
comes last.

Records and settings are not listed, because the names of their fields are public.
"""

PATHS = {
    "Buffer": ("_shard",),
    "Shard": ("view", "sampler", "store", "priority", "index", "max_priority", "ignored"),
    # Stores
    "Table": ("ring", "columns", "rule"),
    "Tape": (
        "ring", "obs", "reward", "other", "marks", "anchor", "clock", "head", "stored", "elapsed"
    ),
    "Trajectories": ("ring", "columns", "head", "stored", "since_entry"),
    "Ring": ("tail", "held", "waiting", "serial"),
    "Columns": ("arrays",),
    "ReservoirRule": ("seed", "offered", "writes"),
    # What samplers draw from
    "Masses": ("sums", "minima"),
    "MassesAndMaxima": ("sums", "minima", "negated"),
    "Tree": ("leaves", "nodes"),
    "WideTree": ("levels",),
    "Ranking": ("order", "law"),
    "Order": ("key", "size", "run", "logs", "loads"),
    "Run": ("key", "position"),
    "Log": ("key", "position", "sign", "below", "shift"),
    # The learner and the drop-in
    "Learner": (
        "params", "target_params", "opt_state", "updates", "_others", "_tau", "_since_move"
    ),
    "TrajectoryBufferState": ("buffer",),
    "TrajectoryQueueState": ("buffer",),
}  # fmt: skip

STATIC_FIELDS = {"Transitions": 3, "Sequences": 7}
"""How many each class was released with, if it has gained more, which must come last.

A pickled `PyTreeDef` holds so many values, and JAX crashes if the class now asks for more.
"""
