"""A vision model that recites: each token of a script is followed by the next, and then it ends."""

from itertools import pairwise

from tokenizers import Tokenizer

from support import checkpoints


def save_scripted(source, folder, template, scripts, shunned=(), special=()):
    """`shunned` tokens start nothing by chance, where a schema rules out the last script."""
    longer = {"text_config": checkpoints.TEXT_CONFIG | {"max_position_embeddings": 4096}}
    checkpoints.copy_with(source, folder, config=longer, chat_template={"chat_template": template})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*special])
    tokenizer.add_tokens([token for script in scripts for token in script if token not in special])
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = [[*map(tokenizer.token_to_id, script), 2] for script in scripts]
    # A script that comes back to a token loops for ever.
    steps = dict(reversed([pair for script in ids for pair in pairwise(script)]))

    def recite(tensors):
        for name, values in tensors.items():
            values.fill_("norm" in name)
        for feature, (token, following) in enumerate(steps.items()):
            tensors["model.text_model.embed_tokens.weight"][token, feature] = 1
            tensors["lm_head.weight"][following, feature] = 10
        for token in shunned:
            tensors["lm_head.weight"][
                tokenizer.token_to_id(token), [*steps].index(ids[-1][0])
            ] = -10

    return checkpoints.copy_with(folder, folder, recite)
