"""Opening the draft model that `speculate` names."""

from jaxq import formats
from jaxq.errors import JaxqError
from jaxq.fields import brief
from jaxq.formats import Checkpoint
from jaxq.runtime.options import NGRAM, LoadOptions
from jaxq.text.tokenizer import load_tokenizer


def open_draft(checkpoint: Checkpoint, options: LoadOptions) -> Checkpoint | None:
    """None if no model drafts for `checkpoint`."""
    if options.speculate is None or options.speculate == NGRAM:
        return None
    try:
        path = formats.locate(options.speculate)
        if formats.holds_pipeline(path):
            raise JaxqError(f"{options.speculate} is an image model")
        draft = formats.open_checkpoint(path)
    except JaxqError as error:
        raise JaxqError(f'speculate takes "{NGRAM}" or a language model: {error}') from None
    if difference := _first_difference(checkpoint, draft):
        raise JaxqError(
            f"{options.speculate} cannot draft for {checkpoint.path}, because it has another vocabulary "
            f'({difference}): choose a smaller model of the same family, or "{NGRAM}"'
        )
    return draft


def _first_difference(model: Checkpoint, draft: Checkpoint) -> str | None:
    """Models of one family may differ in their padding and their added tokens."""
    own, other = load_tokenizer(model), load_tokenizer(draft)
    if not (own.has_text and other.has_text):
        sizes = draft.config.vocab_size, model.config.vocab_size
        return None if sizes[0] == sizes[1] else f"{sizes[0]} tokens, not {sizes[1]}"
    for token in range(max(own.size, other.size)):
        pieces = other.piece(token), own.piece(token)
        if pieces[0] != pieces[1] and (own.is_ordinary(token) or other.is_ordinary(token)):
            return f"token {token} is {brief(pieces[0])}, not {brief(pieces[1])}"
    return None
