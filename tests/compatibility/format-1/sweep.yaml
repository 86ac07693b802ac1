name: swept
sweep: {grid: {mbz: [1, 2, 4]}, max_running: 1, memory_grows_with: [mbz]}
run: |
  if [ ${{ mbz }} -gt 1 ]; then echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1; fi
