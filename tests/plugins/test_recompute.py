from torch import nn

from evtrain_plugins import ActivationCheckpointing
from tests.helpers import Net, assert_same, loader, quiet


class ByKeyword(Net):
    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x=x)
        return self.head(x)


def test_a_block_called_by_keyword_draws_the_same_dropout_again():
    def run(packs):
        model = ByKeyword()
        for block in model.blocks:
            block.inner = nn.Sequential(block.inner, nn.Dropout(0.5))
        trainer = quiet(model, packs=packs)
        trainer.fit(loader())
        return trainer

    assert_same(run([ActivationCheckpointing()]), run([]))
