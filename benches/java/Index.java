import java.util.HashMap;
import java.util.SplittableRandom;

/** Builds a map with so many entries, and then updates them at random. */
public final class Index {
    private Index() {}

    public static void main(String[] arguments) {
        int count = Integer.parseInt(arguments[0]);
        var index = new HashMap<Integer, long[]>();
        for (int key = 0; key < count; key++) {
            index.put(key, new long[] {key, key, key, key, 0, 0, 0, 0});
        }
        var random = new SplittableRandom(1);
        for (int step = 0; step < 4 * count; step++) {
            index.get(random.nextInt(count))[step % 8]++;
        }
    }
}
