"""Random encoders of each family, saved as the hub has them, and an encoder and a backbone of a user's own."""

import torch

from sedfbda.models import Encoder

SMALL = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
FAMILIES = ["whisper", "wav2vec2", "ast"]


def save_encoder(family, folder, seed=0):
    """Each is saved within a larger model, as the published ones are. Returns that model's encoder."""
    import transformers as hub

    torch.manual_seed(seed)
    if family == "whisper":
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
        tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
        config = hub.WhisperConfig(d_model=16, vocab_size=4, init_std=0.1, **sizes, **tokens)
        model = hub.WhisperForConditionalGeneration(config)
        encoder = model.model.encoder
    elif family == "wav2vec2":
        positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
        model = hub.Wav2Vec2ForCTC(hub.Wav2Vec2Config(conv_dim=[16] * 7, **positions, **SMALL))
        encoder = model.wav2vec2
    else:
        model = hub.ASTForAudioClassification(hub.ASTConfig(num_mel_bins=36, **SMALL))
        encoder = model.audio_spectrogram_transformer
        hub.ASTFeatureExtractor(num_mel_bins=36, mean=-6.0, std=3.0).save_pretrained(folder)
    model.save_pretrained(folder)
    return encoder.eval()


class Loudness(Encoder):
    """Each hundredth of a second's level, times some weights."""

    token_seconds, first_token_seconds = 0.01, 0.005

    def __init__(self, channels=3):
        super().__init__()
        self.channels = channels
        self.gains = torch.nn.Parameter(torch.rand(channels) + 0.5)

    def forward(self, waveform):
        return waveform.reshape(-1, 1000, 160).square().mean(2, keepdim=True).sqrt() * self.gains


class Convolution(torch.nn.Module):
    def __init__(self, bands, latent_size=12, activation=torch.tanh):
        super().__init__()
        self.bands, self.latent_size, self.squash = bands, latent_size, activation
        self.conv = torch.nn.Conv1d(bands, latent_size, 4, 2, 1)

    def forward(self, features):
        return self.squash(self.conv(features.transpose(1, 2)).transpose(1, 2))
