"""The remedy of new weights: the one place that writes its text or reads it."""

_CALL = 'initialize(model, "auto", batch'
NEW_WEIGHTS = f"{_CALL})"


def new_weights_for(layer: str) -> str:
    return f"{_CALL}, layers=[{layer!r}])"


def sets_weights(remedy: str) -> bool:
    return remedy.startswith(_CALL)


def sets_one_layer(remedy: str) -> bool:
    return sets_weights(remedy) and remedy.endswith("])")


def with_loss_fn(remedy: str) -> str:
    """For a diagnosis that was given one. Other remedies stay as they are."""
    return remedy.replace(_CALL, f"{_CALL}, loss_fn", 1)
