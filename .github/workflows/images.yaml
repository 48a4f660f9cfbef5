# Publishes both images for each version tag. Set the variables REGISTRY and IMAGE (its full name, without a
# tag), and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: Images
on:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  publish:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        target: [cpu, cuda]
    env:
      TARGET: ${{ matrix.target }}
      IMAGE: ${{ vars.IMAGE }}
    steps:
      - uses: actions/checkout@v4
      - name: Build
        run: docker build -f deploy/Dockerfile --target "$TARGET" -t built .
      - name: Import the kernels
        run: docker run --rm built python -c "import slotwise_kernels.${TARGET/cuda/gpu}.decoder"
      - name: Push
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          printf %s "$REGISTRY_PASSWORD" | docker login "$REGISTRY" --username "$REGISTRY_USER" --password-stdin
          docker tag built "$IMAGE:${GITHUB_REF_NAME#v}-$TARGET"
          docker push "$IMAGE:${GITHUB_REF_NAME#v}-$TARGET"
