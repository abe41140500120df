"""The forms in which a recipe's stem, blocks and head become one Keras model."""

import functools

import keras
import tensorflow as tf
from keras import layers

from .attention import KINDS
from .basics import WIDTH, Apply, floats, positions
from .parts import HEADS, PARTS, STEMS, WORD_TABLES, table
from .training import STEPS


def unowned(layer):
    """Stands for `own` in a functional model, which finds its layers by itself."""
    return layer


def owned_by(owner):
    def own(layer):
        setattr(owner, f"part_{len(vars(owner))}", layer)
        return layer

    return own


def length_of(ids):
    return floats(tf.shape(ids)[1])


def block_function(own, block, recipe):
    attend = block.attention and KINDS[block.attention.kind](own, block.attention, recipe)
    add = attend and own(layers.Add())
    parts = [PARTS[name](own, recipe) for name in block.parts]
    last = own(layers.Dense(WIDTH))  # so that every block has a gradient to recompute

    def call(x, ids, length):
        if attend:
            x = add([x, attend(x, ids)])
        for part in parts:
            x = part(x, ids, length)
        return last(x)

    return call


def ends(recipe):
    """Returns the makers of the stem and of the head, which share a word table."""
    words = table(**WORD_TABLES[recipe.words])
    return (
        lambda own: STEMS[recipe.stem](own, recipe, words),
        lambda own: HEADS[recipe.head].make(own, recipe.activation, words),
    )


class Composite(layers.Layer):
    """Holds the layers of a function that is made from the tables."""

    def __init__(self, make):
        super().__init__()
        self.supports_masking = True
        self.run = functools.partial(make(owned_by(self)))


class Stem(Composite):
    def __init__(self, make, masks_zero):
        super().__init__(make)
        self.masks_zero = masks_zero

    def call(self, ids):
        return self.run(ids)

    def compute_mask(self, ids, previous_mask=None):
        return keras.ops.not_equal(ids, 0) if self.masks_zero else None


class Block(Composite):
    def call(self, x, ids=None, length=None):
        if ids is None:  # A sequential model hands on only one tensor.
            ids = (positions(x) * 5 + 2) % 7 + tf.zeros_like(x[..., 0], tf.int32)
        return self.run(x, ids, length_of(ids) if length is None else length)


class Top(Composite):
    def call(self, x):
        return self.run(x, tf.sin(x))

    def compute_mask(self, x, previous_mask=None):
        return None


def block_layers(recipe, wrap):
    makers = (functools.partial(block_function, block=b, recipe=recipe) for b in recipe.blocks)
    return [wrap(Block(make)) for make in makers]


def inner_model(number, block, recipe):
    x, ids = keras.Input([recipe.known_length, WIDTH]), ids_input(recipe)
    y = block_function(unowned, block, recipe)(x, ids, Apply(length_of, False)(ids))
    return keras.Model([x, ids] if block.reads_ids else x, y, name=f"block_{number}")


def ids_input(recipe):
    return keras.Input([recipe.known_length], dtype="int32")


def stepping(base, recipe):
    """Gives a model's class the methods of the recipe's step."""
    methods = STEPS[recipe.step]
    return type("Stepping", (base,), dict(methods)) if methods else base


def through(recipe, stem, blocks, head, ids, length):
    x = low = stem(ids)
    for number in recipe.order:
        x = blocks[number](x, ids, length)
    return head(x, low)


def functional(recipe, blocks):
    stem, head = (make(unowned) for make in ends(recipe))
    ids = ids_input(recipe)
    outputs = through(recipe, stem, blocks, head, ids, Apply(length_of, False)(ids))
    return stepping(keras.Model, recipe)(ids, outputs)


def flat(recipe, wrap):
    return functional(recipe, [block_function(unowned, block, recipe) for block in recipe.blocks])


def nested(recipe, wrap):
    def called(number, block):
        inner = wrap(inner_model(number, block, recipe))
        return lambda x, ids, _: inner([x, ids] if block.reads_ids else x)

    return functional(recipe, [called(*pair) for pair in enumerate(recipe.blocks)])


def of_layers(recipe, wrap):
    return functional(recipe, block_layers(recipe, wrap))


def sequential(recipe, wrap):
    (stem, head), blocks = ends(recipe), block_layers(recipe, wrap)
    first = stem(unowned) if recipe.stem == "words" else Stem(stem, recipe.words == "mask_zero")
    chain = [ids_input(recipe), first, *(blocks[number] for number in recipe.order), Top(head)]
    return stepping(keras.Sequential, recipe)(chain)


class Subclassed(keras.Model):
    def __init__(self, recipe, wrap, has_list):
        super().__init__()
        own = owned_by(self)
        stem, head = (make(own) for make in ends(recipe))
        if has_list:
            blocks = self.blocks = block_layers(recipe, wrap)
        else:
            blocks = [block_function(own, block, recipe) for block in recipe.blocks]
        self.run = functools.partial(through, recipe, stem, blocks, head)

    def call(self, ids):
        return self.run(ids, length_of(ids))


class ToldToTrain(Subclassed):
    """Keras tells a model that it trains, and so turns dropout on, only if its call asks."""

    def call(self, ids, training=None):
        return super().call(ids)


def subclassed(has_list):
    def make(recipe, wrap):
        base = ToldToTrain if recipe.seed % 2 else Subclassed
        return stepping(base, recipe)(recipe, wrap, has_list)

    return make


# Each takes the recipe, and a function to put around each block that is a layer.
FORMS = {
    "flat": flat,
    "nested": nested,
    "functional of layers": of_layers,
    "sequential": sequential,
    "list of blocks": subclassed(has_list=True),
    "one block": subclassed(has_list=False),
}
FORMS_WITHOUT_BLOCKS = ("flat", "one block")


def build(recipe, wrap):
    """Makes the model and its weights. Their values depend only on the recipe."""
    keras.utils.set_random_seed(recipe.seed)
    model = FORMS[recipe.form](recipe, wrap)
    if not model.built:
        model(tf.ones([2, recipe.length], tf.int32))
    return model
