# An overlay for any recipe: the network also hears a frozen, pretrained encoder, which is fetched from the hub.
model:
  init_args:
    augmentation:
      mixup: 0.5  # most other changes to a window leave its embeddings alone
data:
  encoder:
    name: openai/whisper-tiny
