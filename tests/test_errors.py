"""The fields of `TopicVaeError`."""

import pickle

import pytest
import sklearn.exceptions

from topicvae import InputError, ModelFolderError, TopicGenerator, TopicModel, TopicVaeError


@pytest.mark.parametrize("error_class", [InputError, ModelFolderError])
def test_parameters_are_spelled_per_interface_and_survive_pickling(error_class):
    error = pickle.loads(pickle.dumps(error_class("Bad {sheet} --sheet.", "Pass {sheet}.", sheet="`sheet`")))
    assert str(error) == "Bad {sheet} --sheet. Pass `sheet`."
    assert error.format_message(lambda name: f"--test-{name}") == "Bad {sheet} --sheet. Pass --test-sheet."


def test_remedy_without_parameters_is_not_a_template():
    assert str(InputError("Bad shares.", "Use {3: 0.7}.")) == "Bad shares. Use {3: 0.7}."


@pytest.mark.parametrize("estimator_class", [TopicModel, TopicGenerator])
def test_not_fitted_error_is_also_that_of_scikit_learn(estimator_class):
    with pytest.raises(sklearn.exceptions.NotFittedError, match="not fitted") as error_info:
        estimator_class().transform(["text"])
    assert isinstance(error_info.value, TopicVaeError)
