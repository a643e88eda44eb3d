package org.apache.mesos;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/**
 * A call or an event of the v1 API, as numbered protobuf fields. What is inside those is encoded as in v0, so the
 * framework's own classes read and write it, whichever release of Mesos or of protobuf they are from.
 */
final class KaonMessage {
    private static final int VARINT = 0;
    private static final int FIXED64 = 1;
    private static final int DELIMITED = 2;
    private static final int FIXED32 = 5;

    /** A field is either a number or bytes. */
    private static final class Field {
        int number;
        long value;
        byte[] bytes;
    }

    private final List<Field> fields = new ArrayList<>();

    KaonMessage add(int number, long value) {
        Field field = new Field();
        field.number = number;
        field.value = value;
        fields.add(field);
        return this;
    }

    KaonMessage add(int number, byte[] bytes) {
        add(number, 0).fields.get(fields.size() - 1).bytes = bytes;
        return this;
    }

    KaonMessage add(int number, KaonMessage message) {
        return add(number, message.toByteArray());
    }

    /** It is 0 if the field is absent. */
    long number(int number) {
        long last = 0;
        for (Field field : fields) {
            last = field.number == number ? field.value : last;
        }
        return last;
    }

    List<byte[]> list(int number) {
        List<byte[]> all = new ArrayList<>();
        for (Field field : fields) {
            if (field.number == number && field.bytes != null) {
                all.add(field.bytes);
            }
        }
        return all;
    }

    /** They are empty if the field is absent. */
    byte[] bytes(int number) {
        List<byte[]> all = list(number);
        return all.isEmpty() ? new byte[0] : all.get(all.size() - 1);
    }

    KaonMessage message(int number) throws IOException {
        return parse(bytes(number));
    }

    byte[] toByteArray() {
        ByteArrayOutputStream out = new ByteArrayOutputStream();
        for (Field field : fields) {
            writeVarint(field.number << 3 | (field.bytes == null ? VARINT : DELIMITED), out);
            writeVarint(field.bytes == null ? field.value : field.bytes.length, out);
            if (field.bytes != null) {
                out.write(field.bytes, 0, field.bytes.length);
            }
        }
        return out.toByteArray();
    }

    /** Two encoded messages in a row are one, in which the second's fields take the place of the first's. */
    byte[] mergeInto(byte[] first) {
        byte[] second = toByteArray();
        byte[] both = Arrays.copyOf(first, first.length + second.length);
        System.arraycopy(second, 0, both, first.length, second.length);
        return both;
    }

    /** Fields of fixed width are skipped. */
    static KaonMessage parse(byte[] bytes) throws IOException {
        KaonMessage message = new KaonMessage();
        for (Reader reader = new Reader(bytes); reader.at < bytes.length; ) {
            int tag = (int) reader.varint();
            switch (tag & 7) {
                case VARINT:
                    message.add(tag >>> 3, reader.varint());
                    break;
                case DELIMITED:
                    message.add(tag >>> 3, reader.take(reader.varint()));
                    break;
                case FIXED64:
                    reader.take(8);
                    break;
                case FIXED32:
                    reader.take(4);
                    break;
                default:
                    throw new IOException("an event is not protobuf");
            }
        }
        return message;
    }

    private static void writeVarint(long value, ByteArrayOutputStream out) {
        for (; value >>> 7 != 0; value >>>= 7) {
            out.write((int) value | 0x80);
        }
        out.write((int) value);
    }

    private static final class Reader {
        final byte[] bytes;
        int at;

        Reader(byte[] bytes) {
            this.bytes = bytes;
        }

        long varint() throws IOException {
            long value = 0;
            for (int shift = 0; ; shift += 7) {
                byte next = take(1)[0];
                value |= (long) (next & 0x7f) << shift;
                if (next >= 0) {
                    return value;
                }
            }
        }

        byte[] take(long count) throws IOException {
            if (count < 0 || count > bytes.length - at) {
                throw new IOException("an event ends within a field");
            }
            at += (int) count;
            return Arrays.copyOfRange(bytes, at - (int) count, at);
        }
    }
}
