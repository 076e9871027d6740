"""The `Buffer` and its verbs. Only this package touches a buffer's private fields."""
