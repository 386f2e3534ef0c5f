"""Stop word lists, and the detection of a corpus's language from them."""

__lazy_modules__ = ["stopwordsiso"]
import re
from collections.abc import Mapping

import stopwordsiso

from ..errors import InputError

# Stop words are about half of the tokens in prose. The list of another language matches a few percent.
MIN_STOP_WORD_COVERAGE = 0.15
# For each language that is detected by its letters: those, and the minimum fraction of tokens that contain one.
_DISTINCTIVE_LETTERS = {
    "ja": (re.compile("[\u3041-\u30ff]"), 0.1),
    "zh": (re.compile("[\u3400-\u9fff]"), 0.5),
    "ko": (re.compile("[\uac00-\ud7a3]"), 0.3),
    "ar": (re.compile("ة"), 0.05),
    "tr": (re.compile("[ığ]"), 0.1),
}

# Published English lists also contain content words, such as "bill", "computer", "fire", "interest" and "state".
_ENGLISH_STOP_WORDS = """
a an the this that these those such same other others another each every either neither both all any some no none
few fewer less least many much more most several enough own various certain
i me my mine myself we us our ours ourselves you your yours yourself yourselves he him his himself she her hers herself
it its itself they them their theirs themselves one ones thee thou thy ye
who whom whose which what whoever whatever whichever when whenever where wherever why how
anybody anyone anything anywhere everybody everyone everything everywhere nobody nothing nowhere
somebody someone something somewhere somehow somewhat sometime sometimes anyway
about above across after against along amid among amongst around as at before behind below beneath beside besides
between beyond by despite down during except for from in inside into like near of off on onto out outside over per
since than through throughout till to toward towards under unlike until unto up upon via with within without
and or nor but yet so if unless because although though while whilst whereas whether then else also
however therefore thus hence moreover furthermore nevertheless nonetheless otherwise meanwhile instead accordingly
here there hereby herein herewith heretofore hereafter hitherto thereby therein thereof thereon thereto therefrom
thereafter whereby wherein
am is are was were be been being have has had having do does did doing done
can cannot could may might must shall should will would ought
get gets got getting go goes going went gone make makes made making let lets say says said saying
become becomes became seem seems seemed come comes came take takes took taken give gives gave given put
ll re ve ain aren couldn didn doesn don hadn hasn haven isn mustn shouldn wasn weren wouldn
im ive dont doesnt didnt isnt cant thats youre
not yes very too quite rather really just only even ever never always often usually again once already still now
almost perhaps maybe probably actually indeed especially well soon ago away back further far together
two three four five six seven eight nine ten thing things way lot etc ie eg oh ok okay mr mrs
ain't aren't can't couldn't didn't doesn't don't hadn't hasn't haven't isn't mustn't shouldn't wasn't weren't won't
wouldn't couldnt hasnt havent wasnt wont wouldnt
please pls thank thanks hi hello hey dear know think want need tell
"""


def get_stop_words(language: str) -> frozenset[str]:
    """Return the stop words for an ISO 639-1 code."""
    if language == "en":
        return frozenset(_ENGLISH_STOP_WORDS.split())
    return frozenset(stopwordsiso.stopwords(language))


def validate_language(language: str | None) -> str | None:
    """Normalize a `language` argument to "auto", a lowercase ISO 639-1 code, or None for no stop list.

    Raises:
        InputError: There is no stop list for `language`.
    """
    code = str(language).lower()
    if code == "none":
        return None
    if code != "auto" and code not in stopwordsiso.langs():
        raise InputError(
            f"There is no stop list for `language` {language!r}.",
            f'Use "auto", "none", or one of these ISO 639-1 codes: {", ".join(sorted(stopwordsiso.langs()))}.',
        )
    return code


def detect_language(frequencies: Mapping[str, float]) -> str | None:
    """Return the language whose stop list covers the most tokens, or None if none reaches `MIN_STOP_WORD_COVERAGE`.

    Args:
        frequencies: Each word's fraction of all tokens in the corpus.
    """
    # Short texts in these languages have too few stop words.
    non_ascii = [(word, frequency) for word, frequency in frequencies.items() if not word.isascii()]
    for language, (letters, min_fraction) in _DISTINCTIVE_LETTERS.items():
        if sum(frequency for word, frequency in non_ascii if letters.search(word)) >= min_fraction:
            return language
    # Sorting makes the sums and the ties independent of the hash seed.
    coverage = {
        language: sum(frequencies.get(word, 0) for word in sorted(get_stop_words(language)) if not word.isdigit())
        for language in sorted(stopwordsiso.langs())
    }
    best_language = max(coverage, key=coverage.__getitem__)
    return best_language if coverage[best_language] >= MIN_STOP_WORD_COVERAGE else None
