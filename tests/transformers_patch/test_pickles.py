"""A patch pickled by commit f5dc754 still loads, runs and can be removed."""

import pickle
from pathlib import Path

from transformers_patch.tiny_models import assert_same_step, build_model, make_batch

from crossent.transformers import unpatch


def test_saved_patch_skips_the_logits_and_can_be_removed():
    model = build_model()

    class ForwardUnpickler(pickle.Unpickler):
        def persistent_load(self, persistent_id):
            return model

    with (Path(__file__).parent / "data/patched-forward-f5dc754.pickle").open("rb") as file:
        state = ForwardUnpickler(file).load()
    vars(model).update(state)
    assert_same_step(build_model(), model)
    assert unpatch(model)(**make_batch()).logits is not None
    assert state.keys().isdisjoint(vars(model))
