"""The decode loop: scheduling generations, choosing tokens and handing steps to a sink."""
