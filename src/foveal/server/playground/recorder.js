// The microphone.

/** Records until `signal` aborts, and returns the file. */
export async function record(signal) {
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(`The microphone cannot be used: ${error.message}`);
  });
  try {
    if (signal.aborted) return null; // The browser was still asking for leave.
    const recorder = new MediaRecorder(stream);
    recorder.start();
    signal.onabort = () => recorder.stop();
    const { data } = await new Promise((resolve) => (recorder.ondataavailable = resolve));
    const extension = data.type.match(/\/(\w+)/)?.[1];
    return data.size ? new File([data], `recording.${extension}`, { type: data.type }) : null;
  } finally {
    for (const track of stream.getTracks()) track.stop();
  }
}
