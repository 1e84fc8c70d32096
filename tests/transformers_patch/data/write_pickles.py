"""Write the pickle fixture. It records commit f5dc754: run this with that commit only."""

import pickle
from pathlib import Path

import transformers

from crossent.transformers import patch


class ForwardPickler(pickle.Pickler):
    """Omits the model, so that the fixture does not depend on the version of transformers."""

    def persistent_id(self, obj):
        return "model" if isinstance(obj, transformers.PreTrainedModel) else None


def main():
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=32, intermediate_size=8, num_hidden_layers=0
    )
    model = transformers.LlamaForCausalLM(config)
    original_names = set(vars(model))
    state = {name: x for name, x in vars(patch(model)).items() if name not in original_names}
    assert set(state) == {"forward", "_crossent_patch"}
    with Path(__file__).with_name("patched-forward-f5dc754.pickle").open("wb") as file:
        ForwardPickler(file).dump(state)


if __name__ == "__main__":
    main()
