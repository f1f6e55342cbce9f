"""A causal language model from transformers, which takes one greedy step for many texts at once."""

import torch
import transformers


class Model:
    def __init__(self, name):
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._network = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
        # By a text's key, each layer's attention keys and values for what the model has read of it.
        self._caches = {}

    def encode(self, prompt, max_tokens):
        tokens = self._tokenizer.encode(prompt)
        room = self._network.config.max_position_embeddings
        if len(tokens) + max_tokens > room:
            raise ValueError(f"The prompt has {len(tokens)} tokens, and the whole may have {room}.")
        return tokens

    def keep_only(self, keys):
        self._caches = {key: cache for key, cache in self._caches.items() if key in keys}

    @torch.inference_mode()
    def step(self, texts):
        """Add a token to each text. Returns the new characters of each, or None if it has ended."""
        # Prompts differ too much in length to share a pass. Those under way all take one. A text
        # that was begun in a process which has died is read anew, like a prompt.
        under_way = [text for text in texts if text.key in self._caches]
        for text in texts:
            if text.key not in self._caches:
                self._extend([text], len(text.tokens))
        if under_way:
            self._extend(under_way, 1)
        return [self._news(text) for text in texts]

    def _extend(self, texts, unread):
        """The caches are padded on the left to one length, and a mask hides the padding."""
        lengths = torch.tensor([len(text.tokens) for text in texts])
        pads = (lengths.max() - lengths).tolist()
        cache = transformers.DynamicCache()
        caches = [self._caches.get(text.key, ()) for text in texts]
        for layer in range(len(caches[0])):
            pairs = [
                [torch.nn.functional.pad(part, (0, 0, pad, 0)) for part in own[layer]]
                for own, pad in zip(caches, pads, strict=True)
            ]
            cache.update(*map(torch.stack, zip(*pairs, strict=True)), layer)
        output = self._network(
            input_ids=torch.tensor([text.tokens[-unread:] for text in texts]),
            position_ids=lengths[:, None] + torch.arange(-unread, 0),
            attention_mask=torch.arange(lengths.max()) >= torch.tensor(pads)[:, None],
            cache=cache,
            logits_to_keep=1,
        )
        for row, (text, pad) in enumerate(zip(texts, pads, strict=True)):
            self._caches[text.key] = [
                (each.keys[row, :, pad:], each.values[row, :, pad:]) for each in cache.layers
            ]
            text.tokens.append(int(output.logits[row, -1].argmax()))

    def _news(self, text):
        if text.tokens[-1] == self._tokenizer.eos_token_id:
            return None
        # A character may take several tokens, and decodes as U+FFFD until the last has come.
        whole = self._tokenizer.decode(text.tokens[text.start :]).rstrip("\ufffd")
        news, text.sent = whole[text.sent :], len(whole)
        return news
