package org.apache.mesos;

import java.io.BufferedInputStream;
import java.io.BufferedOutputStream;
import java.io.Closeable;
import java.io.DataInputStream;
import java.io.EOFException;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.net.InetSocketAddress;
import java.net.Socket;
import java.net.URI;
import java.nio.charset.StandardCharsets;
import java.util.Map;
import java.util.TreeMap;

/**
 * One HTTP connection to a master or an agent. Java 8's own client won't do: while a thread waits for an event, no
 * other can close its stream.
 */
final class KaonConnection implements Closeable {
    private static final int CONNECT_MILLIS = 5_000;
    private static final int MAX_LINE_CHARS = 16 << 10;
    private static final int MAX_RECORD_BYTES = 256 << 20;

    /** A response. One that begins a stream has no body. */
    static final class Reply {
        int status;
        final Map<String, String> headers = new TreeMap<>(String.CASE_INSENSITIVE_ORDER);
        String body = "";

        @Override
        public String toString() {
            return status + " " + body.trim();
        }
    }

    private final URI url;
    private final int timeoutMillis;
    private final Socket socket = new Socket();
    private InputStream in;
    private OutputStream out;
    private final InputStream chunks = new Chunks();

    /** It connects for its first call. A timeout of 0 stands for none. */
    KaonConnection(URI url, int timeoutMillis) {
        this.url = url;
        this.timeoutMillis = timeoutMillis;
    }

    /** Each of the headers ends with its line break. */
    Reply post(String headers, KaonMessage call) throws IOException {
        if (in == null) {
            socket.connect(new InetSocketAddress(url.getHost(), url.getPort()), CONNECT_MILLIS);
            socket.setTcpNoDelay(true);
            socket.setSoTimeout(timeoutMillis);
            out = new BufferedOutputStream(socket.getOutputStream());
            in = new BufferedInputStream(socket.getInputStream());
        }
        byte[] body = call.toByteArray();
        String head = "POST " + url.getRawPath() + " HTTP/1.1\r\nHost: " + url.getRawAuthority() + "\r\n" + headers
            + "Content-Type: application/x-protobuf\r\nAccept: application/x-protobuf\r\n"
            + "Content-Length: " + body.length + "\r\n\r\n";
        out.write(head.getBytes(StandardCharsets.ISO_8859_1));
        out.write(body);
        out.flush();

        Reply reply = new Reply();
        String[] words = readLine(in).split(" ");
        if (words.length < 2 || !words[0].startsWith("HTTP/")) {
            throw new IOException("the answer is not plain HTTP; does the master lack --http-insecure?");
        }
        reply.status = parseCount(words[1], 10);
        for (String line = readLine(in); !line.isEmpty(); line = readLine(in)) {
            String[] header = line.split(":", 2);
            reply.headers.put(header[0], header[header.length - 1].trim());
        }
        reply.body = new String(read(in, reply.headers.getOrDefault("Content-Length", "0")), StandardCharsets.UTF_8);
        return reply;
    }

    /** The next record of the stream that a call has begun. Its end is an exception. */
    KaonMessage nextEvent() throws IOException {
        return KaonMessage.parse(read(chunks, readLine(chunks)));
    }

    /** Any thread may close it, which ends the wait of any other. */
    @Override
    public void close() {
        try {
            socket.close();
        } catch (IOException ignored) {
            // It is closed all the same.
        }
    }

    private static byte[] read(InputStream from, String length) throws IOException {
        byte[] bytes = new byte[parseCount(length, 10)];
        new DataInputStream(from).readFully(bytes);
        return bytes;
    }

    private static String readLine(InputStream from) throws IOException {
        StringBuilder line = new StringBuilder();
        for (int next = from.read(); next != '\n'; next = from.read()) {
            if (next < 0) {
                throw new EOFException("the connection has closed");
            }
            if (line.append((char) next).length() > MAX_LINE_CHARS) {
                throw new IOException("a line is too long");
            }
        }
        return line.toString().trim();
    }

    private static int parseCount(String text, int radix) throws IOException {
        try {
            int count = Integer.parseInt(text, radix);
            if (count >= 0 && count <= MAX_RECORD_BYTES) {
                return count;
            }
        } catch (NumberFormatException ignored) {
            // It gets the same error as a number that is too large.
        }
        throw new IOException("the answer has a bad length or status");
    }

    /** The body of a chunked response. */
    private final class Chunks extends InputStream {
        private int left;

        @Override
        public int read() throws IOException {
            byte[] one = new byte[1];
            return read(one, 0, 1) < 0 ? -1 : one[0] & 0xff;
        }

        @Override
        public int read(byte[] into, int offset, int most) throws IOException {
            if (left == 0) {
                // A line break follows each chunk.
                String size = readLine(in);
                left = parseCount(size.isEmpty() ? readLine(in) : size, 16);
            }
            int count = left == 0 ? -1 : in.read(into, offset, Math.min(most, left));
            left -= Math.max(count, 0);
            return count;
        }
    }
}
