"""Models that recite: each token of a script is followed by the next, and then they end."""

from itertools import pairwise

from tokenizers import Tokenizer

from . import checkpoints


def save_reciter(folder, scripts):
    """A text model, whose prompt is the messages' texts."""
    checkpoints.save_llama(folder, tie_word_embeddings=False)
    template = {"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    checkpoints.copy_with(folder, folder, tokenizer_config=template)
    return _teach(folder, "model", scripts, 1)


def save_scripted(source, folder, template, scripts, shunned=(), special=()):
    """A vision model. `shunned` tokens start nothing where a schema rules out the last script."""
    longer = {"text_config": checkpoints.TEXT_CONFIG | {"max_position_embeddings": 4096}}
    checkpoints.copy_with(source, folder, config=longer, chat_template={"chat_template": template})
    return _teach(folder, "model.text_model", scripts, 10, shunned, special)


def _teach(folder, decoder, scripts, weight, shunned=(), special=()):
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
            tensors[f"{decoder}.embed_tokens.weight"][token, feature] = 1
            tensors["lm_head.weight"][following, feature] = weight
        for token in shunned:
            tensors["lm_head.weight"][
                tokenizer.token_to_id(token), [*steps].index(ids[-1][0])
            ] = -weight

    return checkpoints.copy_with(folder, folder, recite)
