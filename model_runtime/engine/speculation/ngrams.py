"""Guesses a sequence's next tokens from its own earlier text."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

NGRAM = 3  # `catch_up` is unrolled for this length
# A longer match is likelier to continue, so match lengths are divided into bands, each with its own hit rate.
BAND_STARTS = (5, 9, 16)
FIRST_HIT_RATES = (0.3, 0.5, 0.75, 0.9)
LEARNING_RATE = 0.1


class NgramDrafter:
    """A `Drafter` that finds the last occurrence of the latest three tokens, and guesses what followed there.

    Every guess is scored against the token that comes, whether or not it was used as a draft, so that the
    hit rates are known at no cost. A token takes constant time.
    """

    def __init__(self, tokens: Sequence[int], start: int = 0) -> None:
        """`tokens` is shared with the sequence, which only appends to it.

        Those before `start` are not read.
        """
        self._tokens = tokens
        self.num_read = max(len(tokens) - 1, NGRAM - 1)
        read = tokens[start : self.num_read]
        ngrams = zip(*(read[offset:] for offset in range(NGRAM)), strict=False)
        # An n-gram's hash -> the position after its latest occurrence. A collision is only a bad guess.
        self._after = dict(zip(map(hash, ngrams), range(start + NGRAM, start + len(read) + 1), strict=True))
        self._source = 0  # the position of the token that is expected next; 0 is none
        self._matched = 0
        self._hit_rates = list(FIRST_HIT_RATES)

    def catch_up(self) -> bool:
        tokens, after, source, end = self._tokens, self._after, self._source, self.num_read
        if end >= len(tokens):
            return source > 0
        first, second = tokens[end - 2 : end]
        for token in tokens[end:]:
            end += 1
            if source:
                hit = tokens[source] == token
                band = bisect_right(BAND_STARTS, self._matched)
                self._hit_rates[band] += LEARNING_RATE * (hit - self._hit_rates[band])
                source = source + 1 if hit else 0
                self._matched += 1
            key = hash((first, second, token))
            if not source and key in after:
                source = after[key]
                self._matched = self._common_length(source, end)
            after[key] = end
            first, second = second, token
        self._source, self.num_read = source, end
        return source > 0

    def guesses(self) -> Iterator[tuple[int, float]]:
        period = len(self._tokens) - self._source  # at the end of the text, the guessed passage repeats
        chance, count = 1.0, 0
        while True:
            chance *= self._hit_rates[bisect_right(BAND_STARTS, self._matched + count)]
            yield self._tokens[self._source + count % period], chance
            count += 1

    def _common_length(self, earlier_end: int, end: int) -> int:
        tokens, length = self._tokens, NGRAM
        longest = min(earlier_end, BAND_STARTS[-1])
        while length < longest and tokens[earlier_end - 1 - length] == tokens[end - 1 - length]:
            length += 1
        return length
