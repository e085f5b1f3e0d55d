import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;

/** The twin suite's program for a JVM. tests/src/harness/twin.rs has the phases. */
public final class Heap {
    private static final int RECORD = 64 << 10;
    private static final List<byte[][]> RECORDS = new ArrayList<>();
    private static volatile int sum;

    private Heap() {}

    private static byte[][] record(int objects, int size) {
        byte[][] record = new byte[objects][size];
        fill(record, 1);
        return record;
    }

    private static byte[][] record(Random random) {
        int size = 512 << random.nextInt(5);
        return record(RECORD / size, size);
    }

    private static void fill(byte[][] record, int value) {
        for (byte[] object : record) {
            Arrays.fill(object, (byte) value);
        }
    }

    private static void readAll() {
        int total = 0;
        for (int i = 0; i < RECORDS.size(); i++) {
            for (byte[] object : RECORDS.get(i)) {
                for (int at = 0; at < object.length; at += 4096) {
                    total += object[at];
                }
            }
        }
        sum = total;
    }

    private static void keepReading() {
        try {
            while (true) {
                synchronized (RECORDS) {
                    readAll();
                }
                Thread.sleep(100);
            }
        } catch (InterruptedException e) {
            throw new IllegalStateException(e);
        }
    }

    private static void goThrough(String phase, int count, Random random)
            throws IOException, InterruptedException {
        switch (phase) {
            case "grow":
                while (RECORDS.size() < count) {
                    RECORDS.add(record(random));
                }
                break;
            case "churn":
                for (int i = 0; i < count; i++) {
                    RECORDS.set(random.nextInt(count), record(random));
                }
                break;
            case "fork":
                // A JVM's child lasts only until its exec, but leaves every page write-protected.
                new ProcessBuilder("true").start().waitFor();
                for (int i = 0; i < count; i += 4) {
                    fill(RECORDS.get(i), 2);
                }
                return;
            case "reap":
                return;
            case "shrink":
                RECORDS.removeIf(record -> random.nextInt(8) != 0);
                break;
            case "regrow":
                for (int i = 0; i < count * 3 / 2; i++) {
                    RECORDS.add(record(1, RECORD - 16));
                }
                break;
            default:
                throw new IllegalArgumentException("no phase is called " + phase);
        }
        // This also uncommits.
        System.gc();
    }

    public static void main(String[] arguments) throws IOException, InterruptedException {
        int count = Integer.parseInt(arguments[0]);
        Thread reader = new Thread(Heap::keepReading);
        reader.setDaemon(true);
        reader.start();
        Random random = new Random(1);
        BufferedReader lines = new BufferedReader(new InputStreamReader(System.in));
        System.out.println(0);
        for (String line = lines.readLine(); line != null; line = lines.readLine()) {
            synchronized (RECORDS) {
                goThrough(line, count, random);
            }
            System.out.println(0);
        }
    }
}
